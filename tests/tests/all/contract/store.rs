use moorline_kernel::port::{Batch, Input, Records, StoreEvent};

use super::{Rig, on_both};

on_both!(what_was_called_durable_is_there_at_the_next_start);

async fn what_was_called_durable_is_there_at_the_next_start(rig: &Rig) {
    let large = vec![7; 3 << 20];
    let batches = [
        (0, vec![(&b"kept"[..], Some(&b"old"[..])), (b"gone", Some(b"x")), (b"empty", Some(b""))]),
        (0, vec![(b"kept", Some(&large)), (b"gone", None), (b"never there", None), (b"jzz", Some(b"x"))]),
        (b'k', vec![(b"after the clearing", Some(b"x"))]),
    ];
    let mut expected = Records::new();
    for (clear_below, batch) in batches {
        let mut machine = rig.open("host").await;
        assert_eq!(machine.records, expected);
        let changes = batch.iter().map(|(key, value)| (key.to_vec(), value.map(<[u8]>::to_vec))).collect();
        machine.store.submit(Batch { clear_below, changes: std::sync::Arc::new(changes) });
        let answer = machine
            .next(|input| match input {
                Input::Store(StoreEvent::Room(_)) => None,
                Input::Store(event) => Some(event),
                _ => None,
            })
            .await;
        assert_eq!(answer, StoreEvent::Durable);
        machine.close().await;
        expected.retain(|key, _| key[0] >= clear_below);
        for (key, value) in batch {
            match value {
                Some(value) => expected.insert(key.to_vec(), value.to_vec()),
                None => expected.remove(key),
            };
        }
    }
    assert_eq!(rig.open("host").await.records, expected);
}
