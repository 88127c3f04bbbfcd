use moorline_kernel::port::{Batch, Input, Records, StoreEvent};

use super::{Rig, on_both};

on_both!(what_was_called_durable_is_there_at_the_next_start);

async fn what_was_called_durable_is_there_at_the_next_start(rig: &Rig) {
    let large = vec![7; 3 << 20];
    let batches = [
        vec![(&b"kept"[..], Some(&b"old"[..])), (b"gone", Some(b"x")), (b"empty", Some(b""))],
        vec![(b"kept", Some(&large)), (b"gone", None), (b"never there", None)],
    ];
    let mut expected = Records::new();
    for batch in batches {
        let mut machine = rig.open("host").await;
        assert_eq!(machine.records, expected);
        machine.store.submit(Batch(
            batch.iter().map(|(key, value)| (key.to_vec(), value.map(<[u8]>::to_vec))).collect(),
        ));
        let answer =
            machine.next(|input| if let Input::Store(event) = input { Some(event) } else { None }).await;
        assert_eq!(answer, StoreEvent::Durable);
        machine.close().await;
        for (key, value) in batch {
            match value {
                Some(value) => expected.insert(key.to_vec(), value.to_vec()),
                None => expected.remove(key),
            };
        }
    }
    assert_eq!(rig.open("host").await.records, expected);
}
