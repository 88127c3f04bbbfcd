//! The rules of `docs/joining.md`, with real nodes where tokens change hands.

use moorline::{ErrorCode, InvitationState, JoinPolicy, Node, Peer, Plane, Seed, Tier, Workload};
use moorline_kernel::api::{AdmissionRequest, Reply, Request};
use moorline_sim::{Cluster, Setup, Sim};
use tokio::time::sleep;

use crate::{Script, secs};

use ErrorCode::{InvitationExpired, InvitationRevoked, InvitationUsed, TokenRefused};
use Tier::{Discovered, Paired, Pinned};

struct Office {
    cluster: Cluster,
    plane: Plane,
    _node: Node,
}

fn office(test: impl AsyncFn(&Office)) {
    let outcome = Cluster::run_twice(1, async |cluster| {
        let node = cluster.start("boss", Node::controller("").no_host()).await.unwrap();
        test(&Office { cluster, plane: node.plane(), _node: node }).await
    });
    assert_eq!(outcome, Ok(()));
}

impl Office {
    async fn join(&self, machine: &str, token: impl AsRef<str>) -> Result<Node, ErrorCode> {
        let host = Node::host("").join(token).task("idle", |ctx| ctx.stopped());
        self.cluster.start(machine, host).await.map_err(|error| error.code())
    }

    async fn refusal(&self, machine: &str, token: impl AsRef<str>) -> ErrorCode {
        self.join(machine, token).await.unwrap_err()
    }

    async fn tier(&self, machine: &str) -> Tier {
        self.plane.node(self.cluster.id(machine)).await.map_or(Discovered, |node| node.tier)
    }

    async fn used(&self) -> Vec<u32> {
        self.plane.invitations().await.unwrap().iter().map(|invitation| invitation.used).collect()
    }
}

#[test]
fn one_paste_gives_trust_both_ways_and_the_invitations_name() {
    office(async |office| {
        let invitation = office.plane.invite().tier(Pinned).name("gpu1").await.unwrap();
        let host = office.join("a", &invitation.token).await.unwrap();
        office.plane.apply(Workload::task("idle").min_tier(Pinned)).await.unwrap().ready().await.unwrap();
        assert_eq!(office.plane.node("gpu1").await.unwrap().id, host.id());
        assert_eq!(office.plane.invitations().await.unwrap()[0].state, InvitationState::Used);
    });
}

#[test]
fn terms_outside_their_bounds_are_refused() {
    office(async |office| {
        let invite = || office.plane.invite();
        for bad in [
            invite().uses(0),
            invite().tier(Discovered),
            invite().expires_in(secs(0)),
            invite().expires_in(secs(3654 * 86_400)),
            invite().name("a b"),
        ] {
            assert_eq!(bad.await.unwrap_err().code(), ErrorCode::Invalid);
        }
        invite().expires_in(secs(3650 * 86_400)).await.unwrap();
        assert_eq!(office.used().await, [0]);
    });
}

fn invitations(sim: &mut Sim) -> Vec<moorline::InvitationInfo> {
    let Ok(Reply::Invitations(all)) = sim.call(Request::Admission(AdmissionRequest::Invitations)) else {
        panic!()
    };
    all
}

#[test]
fn rule_3_of_two_hosts_racing_for_one_use_one_gets_in_whenever_the_leader_dies() {
    for delay_ms in 0..40 {
        let mut sim = Sim::new(Setup::new(delay_ms).controllers(3).hosts(2));
        sim.run_for(secs(5)).unwrap();
        sim.say("invite name=i tier=paired uses=1 life_s=600 foreign=false");
        for host in ["h0", "h1"] {
            sim.act(&format!("join node={host} name=i").parse().unwrap());
        }
        sim.run_for(std::time::Duration::from_millis(delay_ms)).unwrap();
        let leader = sim.leader().unwrap().to_owned();
        sim.crash(&leader);
        sim.run_for(secs(20)).unwrap();

        let mut tiers = [sim.tier("h0"), sim.tier("h1")];
        tiers.sort();
        assert_eq!((tiers, invitations(&mut sim)[0].used), ([Discovered, Paired], 1), "after {delay_ms} ms");
    }
}

#[test]
fn rule_4_a_member_spends_nothing_and_a_higher_tier_costs_a_use() {
    office(async |office| {
        let [first, other] = [office.plane.invite().await.unwrap(), office.plane.invite().await.unwrap()];
        for token in [&first.token, &first.token, &other.token, &first.token] {
            office.join("a", token).await.unwrap().shutdown().await.unwrap();
        }
        assert_eq!(
            (office.used().await, office.refusal("b", &first.token).await),
            (vec![1, 0], InvitationUsed)
        );

        // A host that was refused can try again with another.
        let _b = office.join("b", &other.token).await.unwrap();
        let _a = office.join("a", office.plane.invite().tier(Pinned).await.unwrap().token).await.unwrap();
        assert_eq!((office.used().await, office.tier("a").await), (vec![1, 1, 1], Pinned));
    });
}

#[test]
fn rule_4_a_host_that_has_lost_its_records_redeems_again_for_nothing() {
    let mut sim = Sim::new(Setup::new(1).hosts(1));
    sim.run_for(secs(2)).unwrap();
    for line in [
        "invite name=i tier=paired uses=2 life_s=600 foreign=false",
        "join node=h0 name=i",
        "wipe node=h0 keep_key=true",
        "join node=h0 name=i",
    ] {
        sim.say(line);
    }
    assert_eq!((sim.node("h0").health, invitations(&mut sim)[0].used), (moorline::Health::Healthy, 1));

    // Once it is removed, the same invitation does not bring it back.
    for line in ["dismiss node=h0", "wipe node=h0 keep_key=true", "join node=h0 name=i"] {
        sim.say(line);
    }
    assert_eq!((sim.tier("h0"), invitations(&mut sim)[0].used), (Discovered, 1));
}

#[test]
fn rule_5_a_sync_leaves_an_invited_host_alone_until_it_is_removed_or_pruned() {
    office(async |office| {
        let (plane, token) = (&office.plane, office.plane.invite().uses(2).await.unwrap().token);
        let _hosts = (office.join("a", &token).await.unwrap(), office.join("b", &token).await.unwrap());
        for dry_run in [true, false] {
            assert_eq!(plane.apply_peers([]).dry_run(dry_run).await.unwrap().changes, []);
        }
        assert!(plane.peers().await.unwrap().iter().map(|peer| peer.invited).eq([true, true]));

        plane.remove_peer("a").await.unwrap();
        assert_eq!(plane.apply_peers([]).prune_invited(true).dry_run(true).await.unwrap().changes.len(), 1);
        assert_eq!([office.tier("a").await, office.tier("b").await], [Discovered, Paired]);
        plane.apply_peers([]).prune_invited(true).await.unwrap();
        assert_eq!((office.tier("b").await, plane.peers().await.unwrap().len()), (Discovered, 0));
    });
}

#[test]
fn rule_6_the_list_outranks_a_token_and_takes_the_host_over() {
    office(async |office| {
        let (plane, token) = (&office.plane, office.plane.invite().tier(Pinned).uses(5).await.unwrap().token);
        let [a, b, c] = ["a", "b", "c"].map(|name| office.cluster.id(name));
        let _a = office.join("a", &token).await.unwrap();
        plane
            .apply_peers([Peer::by_key(a, Paired), Peer::by_key(b, Paired), Peer::by_key(c, Discovered)])
            .await
            .unwrap();
        let _b = office.join("b", &token).await.unwrap();
        assert_eq!(office.refusal("c", &token).await, ErrorCode::Conflict);
        assert_eq!(
            (office.tier("a").await, office.tier("b").await, office.used().await),
            (Paired, Paired, vec![1])
        );

        plane.apply_peers([]).await.unwrap();
        assert_eq!(office.tier("a").await, Discovered);
    });
}

#[test]
fn rule_7_revocation_is_checked_first_and_kept_until_the_expiry() {
    office(async |office| {
        let plane = &office.plane;
        let invitation = plane.invite().name("spare").expires_in(secs(100)).await.unwrap();
        let _a = office.join("a", &invitation.token).await.unwrap();
        for which in ["spare", &invitation.info.id[..6], invitation.token.as_str()] {
            assert_eq!(plane.revoke_invitation(which).await.unwrap().state, InvitationState::Revoked);
        }
        plane.invite().await.unwrap();
        plane.rotate_signing_key(secs(0)).await.unwrap();
        assert_eq!(
            (office.refusal("b", &invitation.token).await, office.tier("a").await),
            (InvitationRevoked, Paired)
        );

        let short_lived = plane.invite().expires_in(secs(100)).await.unwrap();
        sleep(secs(101)).await;
        assert_eq!(office.refusal("b", &short_lived.token).await, InvitationExpired);
        plane.invite().await.unwrap();
        assert_eq!(
            (office.used().await.len(), office.refusal("b", &short_lived.token).await),
            (2, InvitationExpired)
        );
    });
}

#[test]
fn rule_8_an_old_key_holds_for_the_shortest_grace_since() {
    office(async |office| {
        let token = office.plane.invite().uses(9).await.unwrap().token;
        office.plane.rotate_signing_key(secs(1000)).await.unwrap();
        let _a = office.join("a", &token).await.unwrap();
        assert_eq!(office.plane.rotate_signing_key(secs(10)).await.unwrap().signing_keys.len(), 3);
        sleep(secs(11)).await;
        assert_eq!(office.refusal("b", &token).await, TokenRefused);
        assert_eq!(office.plane.invitations().await.unwrap()[0].state, InvitationState::Void);
        let _b = office.join("b", office.plane.invite().await.unwrap().token).await.unwrap();
    });
}

/// Has the only one of three controllers that was away lead, by removing the others.
fn hand_over_to(sim: &mut Sim, heir: &str) {
    sim.say(&format!("restart node={heir}"));
    sim.run_for(secs(10)).unwrap();
    for other in ["c0", "c1", "c2"].into_iter().filter(|other| *other != heir) {
        sim.say(&format!("remove-controller node={other}"));
        sim.run_for(secs(10)).unwrap();
    }
    assert_eq!(sim.leader(), Some(heir));
}

fn sleeping_controller() -> (Sim, &'static str) {
    let mut sim = Sim::new(Setup::new(1).controllers(3).hosts(2));
    sim.run_for(secs(5)).unwrap();
    let sleeper = if sim.leader() == Some("c2") { "c1" } else { "c2" };
    sim.say("invite name=old tier=paired uses=9 life_s=9999 foreign=false");
    sim.say("secret tier=paired");
    sim.power_off(sleeper);
    (sim, sleeper)
}

#[test]
fn a_controller_that_slept_through_a_hundred_rotations_and_a_wipe_refuses_the_old_keys() {
    let (mut sim, sleeper) = sleeping_controller();
    (0..100).for_each(|_| sim.say("rotate grace_s=0"));
    sim.say("secret tier=discovered");
    hand_over_to(&mut sim, sleeper);

    let Ok(Reply::Join(info)) = sim.call(Request::Admission(AdmissionRequest::Policy)) else { panic!() };
    assert_eq!((info.signing_keys.len(), info.secret_tier), (1, None));
    for line in [
        "join node=h0 name=old",
        "invite name=new tier=paired uses=1 life_s=99 foreign=false",
        "join node=h1 name=new",
    ] {
        sim.say(line);
    }
    assert_eq!([sim.tier("h0"), sim.tier("h1")], [Discovered, Paired]);
}

#[test]
fn a_key_that_was_revoked_while_a_controller_was_off_stays_out_after_everything_restarts() {
    let (mut sim, sleeper) = sleeping_controller();
    sim.say("peers list=[h0/pinned] keep=[]");
    sim.say("revoke node=h0");
    for node in ["c0", "c1", "c2", "h0"] {
        sim.power_off(node);
        sim.restart(node);
    }
    hand_over_to(&mut sim, sleeper);
    for line in
        ["peers list=[h0/pinned/key] keep=[]", "set-tier node=h0 tier=pinned", "join node=h0 name=old"]
    {
        sim.say(line);
    }
    assert_eq!((sim.tier("h0"), sim.node("h0").status), (Discovered, moorline::Status::Revoked));
}

#[test]
fn a_revoked_host_stops_and_a_new_key_takes_its_name_and_its_work_in_one_step() {
    office(async |office| {
        let (plane, invite) =
            (&office.plane, async || office.plane.invite().name("gpu1").await.unwrap().token);
        let old = office.join("a", invite().await).await.unwrap();
        plane.apply(Workload::task("idle").move_after(None)).await.unwrap().ready().await.unwrap();

        plane.revoke_node("gpu1").await.unwrap();
        assert_eq!(old.stopped().await.unwrap_err().code(), ErrorCode::Revoked);
        let new = office.join("b", invite().await).await.unwrap();
        plane.ready("idle").await.unwrap();
        assert_eq!(
            (plane.node("gpu1").await.unwrap().id, plane.instances(None).await.unwrap()[0].node),
            (new.id(), Some(new.id()))
        );

        assert_eq!(office.refusal("a", invite().await).await, ErrorCode::Revoked);
        assert_eq!(
            plane.add_peer(Peer::by_key(old.id(), Pinned)).await.unwrap_err().code(),
            ErrorCode::Revoked
        );
        let report = plane.apply_peers([Peer::by_key(old.id(), Pinned)]).await.unwrap();
        assert_eq!((report.failed[0].code, office.tier("a").await), (ErrorCode::Revoked, Discovered));
        assert_eq!(plane.revoke_node("boss").await.unwrap_err().code(), ErrorCode::Conflict);
    });
}

#[test]
fn the_policy_says_which_tokens_count_and_keeps_the_secret_that_it_needs() {
    office(async |office| {
        let (plane, invitation) = (&office.plane, office.plane.invite().uses(9).await.unwrap().token);
        assert_eq!(plane.set_join_policy(JoinPolicy::Both).await.unwrap_err().code(), ErrorCode::Conflict);
        let secret = plane.new_join_secret(Paired).await.unwrap();
        assert_eq!(
            (&plane.join_secret().await.unwrap(), office.refusal("a", &secret).await),
            (&secret, TokenRefused)
        );

        plane.set_join_policy(JoinPolicy::Secret).await.unwrap();
        let _hosts = (office.join("a", &secret).await.unwrap(), office.join("b", &secret).await.unwrap());
        assert_eq!(office.refusal("d", &invitation).await, TokenRefused);
        plane.set_join_policy(JoinPolicy::Both).await.unwrap();
        let _d = office.join("d", &invitation).await.unwrap();
        plane.new_join_secret(Pinned).await.unwrap();
        assert_eq!(office.refusal("e", &secret).await, TokenRefused);

        assert_eq!(plane.wipe_join_secret().await.unwrap_err().code(), ErrorCode::Conflict);
        plane.set_join_policy(JoinPolicy::Invitation).await.unwrap();
        for _ in 0..2 {
            assert_eq!(plane.wipe_join_secret().await.unwrap().secret_tier, None);
        }
        assert_eq!(
            (plane.join_secret().await.unwrap_err().code(), office.tier("b").await),
            (ErrorCode::NotFound, Paired)
        );
    });
}

#[test]
fn a_foreign_invitation_that_was_dropped_does_not_return_when_the_clock_goes_back() {
    let mut sim = Sim::new(Setup::new(1).hosts(1));
    sim.run_for(secs(2)).unwrap();
    for line in [
        "federate tier=paired",
        "invite name=old tier=paired uses=1 life_s=600 foreign=true",
        "revoke-invitation name=old",
        "wall-jump node=c0 seconds=3600",
        "invite name=new tier=paired uses=1 life_s=600 foreign=false",
        "wall-jump node=c0 seconds=-3600",
        "join node=h0 name=old",
    ] {
        sim.say(line);
    }
    assert_eq!((invitations(&mut sim).len(), sim.tier("h0")), (1, Discovered));
}

#[test]
fn a_host_that_is_cut_off_starts_anyway_and_joins_later_without_being_given_the_token_again() {
    office(async |office| {
        let token = office.plane.invite().await.unwrap().token;
        office.cluster.isolate("boss");
        office.join("a", &token).await.unwrap().shutdown().await.unwrap();
        let _a = office.cluster.start("a", Node::host("")).await.unwrap();
        office.cluster.heal();
        sleep(secs(10)).await;
        assert_eq!(office.tier("a").await, Paired);
    });
}

#[test]
fn refused_strangers_leave_a_bounded_trace_and_keep_nobody_out() {
    office(async |office| {
        let spent = office.plane.invite().await.unwrap();
        office.plane.revoke_invitation(&spent.info.id).await.unwrap();
        for number in 0..300 {
            assert_eq!(office.refusal(&format!("s{number}"), &spent.token).await, InvitationRevoked);
        }
        let refusals =
            office.plane.audit(0).await.unwrap().iter().filter(|record| record.action == "refuse").count();
        assert_eq!((refusals, office.plane.nodes().await.unwrap().len()), (1, 257));

        let _a = office.join("a", office.plane.invite().await.unwrap().token).await.unwrap();
        sleep(secs(601)).await;
        assert_eq!(office.plane.nodes().await.unwrap().len(), 2);
    });
}

#[test]
fn revoking_a_former_controller_revokes_its_seeds() {
    office(async |office| {
        let token = office.plane.invite().tier(Pinned).await.unwrap().token;
        let builder = Node::host("").join(token).advertise("a").seed(Seed::new("camera", Pinned));
        let _a = office.cluster.start("a", builder).await.unwrap();
        sleep(secs(1)).await;
        office.plane.add_controller("a").await.unwrap();
        sleep(secs(2)).await;
        let camera = office.plane.node("camera").await.unwrap().id;
        office.plane.remove_controller("a").await.unwrap();
        office.plane.revoke_node("a").await.unwrap();
        assert_eq!(office.plane.node(camera).await.unwrap().status, moorline::Status::Revoked);
    });
}
