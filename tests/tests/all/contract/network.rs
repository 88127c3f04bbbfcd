use moorline_kernel::limits;
use moorline_kernel::port::{ConnId, DialId, Input, NetCommand, NetEvent, PeerPolicy};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Machine, Rig, on_both};

on_both!(
    a_connection_names_both_keys_and_carries_frames_in_order,
    either_end_hears_of_a_close_and_numbers_are_not_reused,
    a_dial_to_oneself_or_to_nobody_says_so,
    a_strangers_frames_are_held_to_a_lower_limit,
    a_stream_names_its_opener_and_reaches_no_other_key,
);

impl Machine {
    async fn net(&mut self) -> NetEvent {
        self.next(|input| if let Input::Net(event) = input { Some(event) } else { None }).await
    }
}

pub(super) async fn connect(from: &mut Machine, to: &mut Machine) -> (ConnId, ConnId) {
    from.network.submit(NetCommand::Dial { dial: DialId(7), addr: to.addr.clone() });
    let NetEvent::Connected { conn: near, peer, site, dial } = from.net().await else {
        panic!("no connection")
    };
    assert_eq!((peer, site, dial), (to.id, to.site, Some(DialId(7))));
    let NetEvent::Connected { conn: far, peer, site, dial } = to.net().await else { panic!("no connection") };
    assert_eq!((peer, site, dial), (from.id, from.site, None));
    let policy = PeerPolicy { member: true, ..PeerPolicy::default() };
    from.network.submit(NetCommand::PeerPolicy { peer: to.id, policy });
    to.network.submit(NetCommand::PeerPolicy { peer: from.id, policy });
    (near, far)
}

async fn a_connection_names_both_keys_and_carries_frames_in_order(rig: &Rig) {
    let (mut a, mut b) = (rig.open("a").await, rig.open("b").await);
    let (near, far) = connect(&mut a, &mut b).await;
    let frames = || (0..200).map(|n| vec![n as u8; if n == 100 { 1 << 20 } else { n }]);
    for (machine, conn) in [(&mut a, near), (&mut b, far)] {
        frames().for_each(|bytes| machine.network.submit(NetCommand::Send { conn, bytes }));
    }
    for bytes in frames() {
        assert_eq!(a.net().await, NetEvent::Received { conn: near, bytes: bytes.clone() });
        assert_eq!(b.net().await, NetEvent::Received { conn: far, bytes });
    }
}

async fn either_end_hears_of_a_close_and_numbers_are_not_reused(rig: &Rig) {
    let (mut a, mut b) = (rig.open("a").await, rig.open("b").await);
    let (near, far) = connect(&mut a, &mut b).await;
    a.network.submit(NetCommand::Close { conn: near });
    assert_eq!(
        (a.net().await, b.net().await),
        (NetEvent::Closed { conn: near }, NetEvent::Closed { conn: far })
    );
    a.network.submit(NetCommand::Send { conn: near, bytes: vec![1] });

    let (again, _) = connect(&mut a, &mut b).await;
    assert!(again > near);
    b.close().await;
    assert_eq!(a.net().await, NetEvent::Closed { conn: again });
}

async fn a_dial_to_oneself_or_to_nobody_says_so(rig: &Rig) {
    let (mut a, gone) = (rig.open("a").await, rig.open("b").await);
    let (dial, addr) = (DialId(1), gone.addr.clone());
    gone.close().await;
    a.network.submit(NetCommand::Dial { dial, addr });
    assert!(
        matches!(a.net().await, NetEvent::DialFailed { dial: DialId(1), reason } if reason.contains("refused"))
    );
    a.network.submit(NetCommand::Dial { dial, addr: a.addr.clone() });
    assert_eq!(a.net().await, NetEvent::DialedSelf { dial });
}

async fn a_strangers_frames_are_held_to_a_lower_limit(rig: &Rig) {
    let (mut a, mut b) = (rig.open("a").await, rig.open("b").await);
    let (near, far) = connect(&mut a, &mut b).await;
    b.network.submit(NetCommand::PeerPolicy { peer: a.id, policy: PeerPolicy::default() });
    for extra in [0, 1] {
        a.network
            .submit(NetCommand::Send { conn: near, bytes: vec![0; limits::STRANGER_FRAME_BYTES + extra] });
    }
    assert!(matches!(b.net().await, NetEvent::Received { .. }));
    assert_eq!(b.net().await, NetEvent::Closed { conn: far });
}

async fn a_stream_names_its_opener_and_reaches_no_other_key(rig: &Rig) {
    let (a, b, other) = (rig.open("a").await, rig.open("b").await, rig.open("d").await);
    assert!(a.carrier.open(other.id, vec![b.addr.clone()]).await.is_err());

    let mut near = a.carrier.open(b.id, vec![other.addr.clone(), b.addr.clone()]).await.unwrap();
    near.write_u8(7).await.and(near.flush().await).unwrap();
    let (peer, mut far) = b.carrier.accept().await.unwrap();
    assert_eq!((peer, far.read_u8().await.unwrap()), (a.id, 7));
}
