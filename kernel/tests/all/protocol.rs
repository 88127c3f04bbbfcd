//! Rules 5 and 12 of `docs/trust.md`, and 1 and 2 of `docs/joining.md`: what each side checks of the other's signed messages.

use moorline_kernel::api::{AdmissionRequest, Reply, Request};
use moorline_kernel::base::codec::{self, Kind};
use moorline_kernel::base::{ClusterId, Name};
use moorline_kernel::format::numbered;
use moorline_kernel::model::{
    Chain, Fence, Outcome, Refusal, RuntimeKind, Session, Shortfall, Spec, Tier, Token,
};
use moorline_kernel::port::*;
use moorline_kernel::protocol::Protocol;
use moorline_kernel::wire::*;

use crate::bench::*;
use crate::{facts, key};

fn describe(leader: &mut Bench, signer: u8, cluster: ClusterId, session: Session) {
    let opener = key(HOST).opener().id();
    let description = Description { session, facts: facts(), addr: None, listening: vec![], opener };
    let signed = key(signer).sign(cluster, &description);
    leader.receive(HOST, Message::ToController(ToController::Description(signed)));
}

#[test]
fn rule_12_a_stranger_is_told_only_that_the_host_is_not_enrolled() {
    let mut host = Bench::new(HOST);
    assert_eq!(host.greet(STRANGER, CLUSTER, 1), None);
    host.receive(STRANGER, Message::ToHost(ToHost::ReadLogs { id: 1, fence: Fence::new(1), offset: 0 }));
    assert_eq!(host.sent, [Message::ToController(ToController::NotEnrolled)]);
}

#[test]
fn rule_12_a_host_keeps_to_one_cluster_and_its_latest_leadership() {
    let mut host = Bench::new(HOST);
    assert!(host.greet(CONTROLLER, CLUSTER, 5).is_some());
    assert_eq!(host.greet(CONTROLLER, ClusterId([8; 16]), 6), None);
    assert_eq!(host.greet(CONTROLLER, CLUSTER, 4), None);
}

#[test]
fn rule_12_a_host_checks_sender_signer_cluster_addressee_and_session() {
    let mut host = Bench::new(HOST);
    let (old, session) =
        (host.greet(CONTROLLER, CLUSTER, 1).unwrap(), host.greet(CONTROLLER, CLUSTER, 2).unwrap());
    let (good, controller) = (desired(session, 5, 1, |_| {}), &key(CONTROLLER));
    host.assign(STRANGER, controller, CLUSTER, &good);
    host.assign(CONTROLLER, &key(STRANGER), CLUSTER, &good);
    host.assign(CONTROLLER, controller, ClusterId([8; 16]), &good);
    host.assign(CONTROLLER, controller, CLUSTER, &Desired { host: key(STRANGER).id(), ..good.clone() });
    host.assign(CONTROLLER, controller, CLUSTER, &Desired { session: old, ..good.clone() });
    assert_eq!(host.started, [0; 0]);
    host.assign(CONTROLLER, controller, CLUSTER, &good);
    assert_eq!(host.started, [1]);
}

#[test]
fn rule_12_a_replayed_stale_or_gapped_assignment_does_nothing() {
    let mut host = Bench::new(HOST);
    let session = host.greet(CONTROLLER, CLUSTER, 1).unwrap();
    let gapped = Desired { base: Some(at(6)), ..desired(session, 7, 4, |_| {}) };
    for desired in
        [(5, 1), (5, 2), (4, 3)].map(|(v, fence)| desired(session, v, fence, |_| {})).iter().chain([&gapped])
    {
        host.assign(CONTROLLER, &key(CONTROLLER), CLUSTER, desired);
    }
    assert_eq!(host.started, [1]);
}

#[test]
fn rule_12_a_host_refuses_what_it_cannot_run_and_says_why() {
    let gpu = || RuntimeKind::Custom(Name::lossy("gpu"));
    type Change<'a> = &'a dyn Fn(&mut Spec);
    let cases: [(u64, Change, Refusal); 4] = [
        (1, &|spec| spec.template_mut().runtime = gpu(), Refusal::Runtime(gpu())),
        (
            1,
            &|spec| spec.template_mut().placement.require.push("os == macos".parse().unwrap()),
            Refusal::Rule("os == macos".into()),
        ),
        (1, &|spec| spec.template_mut().resources.cpu_millis = 1001, Refusal::Room(Shortfall::Cpu)),
        (13, &|_| {}, Refusal::Owner("unlucky".into())),
    ];
    for (fence, edit, refusal) in cases {
        let mut host = Bench::new(HOST);
        let session = host.greet(CONTROLLER, CLUSTER, 1).unwrap();
        host.assign(CONTROLLER, &key(CONTROLLER), CLUSTER, &desired(session, 5, fence, edit));
        let Some(Message::ToController(ToController::Heartbeat(beat))) = host.sent.pop() else { panic!() };
        assert_eq!(beat.report.unwrap().instances[0].1.activity, Activity::Over(Outcome::Refused(refusal)));
        assert_eq!(host.started, [0; 0]);
    }
}

#[test]
fn rule_5_a_description_counts_only_fresh_and_under_the_nodes_own_signature() {
    let mut leader = Bench::new(CONTROLLER);
    leader.receive(HOST, Message::ToController(ToController::Knock(at(0))));
    let Some(Message::ToHost(ToHost::Hello { chain: Chain { cluster, .. }, nonce, .. })) = leader.sent.pop()
    else {
        panic!()
    };
    for (signer, nonce, learned) in [(STRANGER, nonce, false), (HOST, nonce ^ 1, false), (HOST, nonce, true)]
    {
        describe(&mut leader, signer, cluster, Session { nonce, boot: 1 });
        let request = Request::Node { node: key(HOST).id().to_string() };
        let Some(Ok(Reply::Nodes(nodes))) = leader.call(request) else { panic!() };
        assert_eq!(nodes[0].name == "edge", learned);
    }
}

#[test]
fn joining_rule_1_a_token_is_shown_only_to_its_own_controllers_and_cluster_and_never_whole() {
    let token = Token::new(CLUSTER, &key(8), &key(9), vec![(key(CONTROLLER).id(), vec![])], None);
    let mut host = Bench::with(HOST, Some(token));
    for (from, cluster, shown) in
        [(STRANGER, CLUSTER, false), (CONTROLLER, ClusterId([8; 16]), false), (CONTROLLER, CLUSTER, true)]
    {
        host.greet(from, cluster, 1);
        assert_eq!(
            host.sent.iter().any(|sent| matches!(sent, Message::ToController(ToController::Join { .. }))),
            shown
        );
    }
    let sent = numbered::encode(Kind::Message, &host.sent);
    assert!(!sent.windows(32).any(|bytes| bytes == key(9).secret()));
}

#[test]
fn joining_rule_2_a_proof_counts_for_one_key_in_one_cluster() {
    for (applicant, elsewhere, admitted) in
        [(STRANGER, false, false), (HOST, true, false), (HOST, false, true)]
    {
        let mut leader = Bench::new(CONTROLLER);
        leader.handle(Input::Advertise("a:1".parse().unwrap()));
        let mut call = |request| leader.call(Request::Admission(request)).unwrap().unwrap();
        call(AdmissionRequest::NewSecret { tier: Tier::Paired });
        call(AdmissionRequest::SetPolicy("secret".parse().unwrap()));
        let Reply::Token(text) = call(AdmissionRequest::Secret) else { panic!() };
        let token: Token = text.as_str().parse().unwrap();

        leader.receive(HOST, Message::ToController(ToController::Knock(at(0))));
        let Some(Message::ToHost(ToHost::Hello { nonce, .. })) = leader.sent.pop() else { panic!() };
        let (session, cluster) = (Session { nonce, boot: 1 }, token.pass.issuer);
        describe(&mut leader, HOST, cluster, session);
        let proof = token.prove(if elsewhere { CLUSTER } else { cluster }, key(applicant).id());
        leader.receive(HOST, Message::ToController(ToController::Join { session, pass: token.pass, proof }));
        assert_eq!(leader.kernel.ledger().unwrap().nodes.contains_key(&key(HOST).id()), admitted);
    }
}

#[test]
fn a_frame_is_in_the_newest_version_that_both_ends_speak() {
    let [old, both, new] = [(1, 1), (1, 3), (2, 2)].map(|(oldest, newest)| Protocol { oldest, newest });
    let frame = |other| both.frame(other, numbered::encode(Kind::Message, &Message::Probe(7)));
    assert_eq!(frame(None), [1, 1, 3, 0, 0, 0, 0x82, 5, 7, 1, 3]);
    assert_eq!([old, both, new].map(|other| frame(Some(other))[0]), [1, 3, 2]);
    assert_eq!((old.agree(new), new.agree(old)), (None, None));
    assert_eq!(new.read(&frame(Some(new))), Ok(Message::Probe(7)));
    assert_eq!(new.read(&frame(None)), Err(codec::DecodeError::Version(1)));
}
