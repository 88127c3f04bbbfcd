use moorline_kernel::port::{Input, LogCommand, LogEvent};

use super::{Machine, Rig, on_both};

on_both!(entries_come_in_one_order_and_again_after_a_restart, only_the_present_term_is_confirmed);

impl Machine {
    fn tell_log(&mut self, command: LogCommand) {
        self.log.submit(command);
    }

    async fn leading(&mut self) -> u64 {
        self.next(|input| if let Input::Log(LogEvent::Leading { term }) = input { Some(term) } else { None })
            .await
    }

    async fn committed(&mut self) -> (u64, Vec<u8>) {
        self.next(|input| match input {
            Input::Log(LogEvent::Committed { index, bytes }) => Some((index, bytes)),
            _ => None,
        })
        .await
    }
}

async fn entries_come_in_one_order_and_again_after_a_restart(rig: &Rig) {
    let mut machine = rig.open("c").await;
    let (term, mut entries) = (machine.leading().await, Vec::new());
    for number in 0..20 {
        machine.tell_log(LogCommand::Propose(vec![number]));
        entries.push(machine.committed().await);
        assert_eq!(entries[usize::from(number)].1, [number]);
    }
    assert!(entries.is_sorted_by(|a, b| a.0 < b.0));
    machine.close().await;

    let mut machine = rig.open("c").await;
    assert!(machine.leading().await >= term);
    for entry in entries {
        assert_eq!(machine.committed().await, entry);
    }
}

async fn only_the_present_term_is_confirmed(rig: &Rig) {
    let mut machine = rig.open("c").await;
    let term = machine.leading().await;
    for (id, term, leading) in [(1, term, true), (2, term + 1, false)] {
        machine.tell_log(LogCommand::Confirm { id, term });
        let answer =
            machine.next(
                |input| if let Input::Log(e @ LogEvent::Confirmed { .. }) = input { Some(e) } else { None },
            );
        assert_eq!(answer.await, LogEvent::Confirmed { id, leading });
    }
}
