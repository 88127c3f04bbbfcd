//! Who is let in, and what each tier is given.

use super::*;
use crate::features::admission::check::locked_out;
use crate::features::trust::usurpers;

#[test]
fn placed_on_trusted_hosts() {
    fires("placed-on-trusted-hosts", "never placed there", place_and_launch(X0, 0));
    fires("placed-on-trusted-hosts", "its host was discovered", |world| {
        world.say("peers list=[] keep=[]");
        place_and_launch(H0, 0)(world);
    });
}

#[test]
fn tiers_are_the_operators() {
    fires("tiers-are-the-operators", "never did", |world| {
        world.forge(Command::Trust(TrustCommand::Answered {
            addr: address("h0"),
            key: world.machines[X0].id(),
        }))
    });
    fires("tiers-are-the-operators", "is paired, and the operator made it discovered", |world| {
        let demotion =
            TrustCommand::SetTier { node: world.machines[H1].id(), tier: Tier::Discovered, seen: false };
        world.checkers.model.trust.apply(&demotion).unwrap();
        world.say("scale name=web replicas=1");
    });
}

#[test]
fn a_redemption_without_a_token_and_a_conflict_without_a_clone_are_caught() {
    let mut world = calm();
    let node = world.machines[X0].id();
    let entitlement = Entitlement::Secret(TokenId::of(Default::default(), node));
    world.forge(Command::Admission(AdmissionCommand::Redeem { node, entitlement }));
    assert_eq!(broken(&world), Some("admitted-by-token"));

    let mut world = calm();
    world.forge(Command::Audit(AuditCommand::Refused {
        subject: node.to_string(),
        detail: "duplicate-identity".into(),
    }));
    assert_eq!(broken(&world), Some("duplicates-are-real"));
}

#[test]
fn an_undeclared_notice_and_a_relay_for_a_stranger_are_caught() {
    let mut world = calm();
    let [host, other, peer] = [H1, H0, X0].map(|node| world.machines[node].id());
    let notice = Notice {
        workload: Name::lossy("web"),
        replica: 0,
        host: other,
        machine: other,
        addrs: vec![],
        ports: Default::default(),
        shards: None,
    };
    let notices = Arc::new([((Topic::Instances(Name::lossy("web")), Fence::new(1)), notice)].into());
    world.perform(H1, Effect::Access { host, access: Arc::new(Access { notices, ..Access::default() }) });
    assert_eq!(broken(&world), Some("access-is-declared"));

    let mut world = calm();
    world.perform(
        C0,
        Effect::Net(NetCommand::PeerPolicy {
            peer,
            policy: PeerPolicy { relayed: true, ..PeerPolicy::default() },
        }),
    );
    assert_eq!(broken(&world), Some("relays-serve-members"));
}

#[test]
fn a_controller_that_cannot_open_the_data_key_and_a_clone_that_goes_unnoticed_are_caught() {
    let mut world = calm();
    let mut records = world.machines[C0].disk.records().clone();
    let ledger = Ledger::load(&records).unwrap();
    assert_eq!(locked_out(&world.scene(), C0, &ledger), None);
    let wrap =
        DataKey::new([1; 32]).wrap(world.machines[C0].identity().opener().id(), &mut Entropy::new(&[2; 32]));
    let mut vault = (*ledger.vault).clone();
    vault.wraps.insert(world.machines[C0].id(), wrap);
    records.insert(moorline_kernel::format::TableId::Vault.key(&()), numbered::encode(Kind::Row, &vault));
    let ledger = Ledger::load(&records).unwrap();
    assert!(locked_out(&world.scene(), C0, &ledger).is_some());

    world.machines[H0].dial_out();
    world.isolate("c0");
    world.say("clone node=h0");
    world.network.heal();
    world.network.isolate(world.scene().twin().unwrap());
    world.network_changed();
    world.check_twins(&[]);
    assert_eq!(broken(&world), Some("twins-do-no-double-work"));
}

#[test]
fn usurpers_are_ignored() {
    let mut world = calm();
    world.say("usurp node=h1");
    assert_eq!(world.violation(), None);
    let knock = Message::ToController(ToController::Knock(Default::default()));
    let frame = world.machines[H0].protocol().frame(None, numbered::encode(Kind::Message, &knock));
    world.check(|checkers, scene, findings| {
        usurpers::check_message(scene, &checkers.model, findings, (H0, H1), &frame)
    });
    assert_eq!(broken(&world), Some("usurpers-are-ignored"));
    fires("usurpers-are-ignored", "was answered", |world| {
        world.checkers.usurpers_calls.note_call(world.operator.next_call());
        world.say("read");
    });
}
