//! The same, for jobs and blobs.

use moorline_kernel::api::{BlobRequest, Request};
use moorline_kernel::ledger::{BlobCommand, JobCommand, ScheduleCommand};
use moorline_kernel::model::{Blob, Exit, JobId, JobResult, Outcome};

use super::*;
use crate::features::jobs::sharing::Asker;

/// Jobs 1 and 2 fill h0 under the tokens 2 and 3, and job 3 waits.
fn busy(world: &mut World) {
    world.say("submit count=3 ms=900000 require=name==h0");
}

fn claim(world: &mut World, job: u64, fence: u64, node: Node) {
    let job = JobId::new(job);
    let fence = Fence::new(fence);
    let node = world.machines[node].id();
    world.forge(Command::Job(JobCommand::Claim { job, fence, node, gpus: Vec::new() }));
}

fn end(world: &mut World, outcome: Outcome) {
    world.forge(Command::Job(JobCommand::End {
        fence: Fence::new(2),
        outcome,
        result: JobResult::default(),
    }));
}

fn catches(invariant: &str, message: &str, sabotage: impl FnOnce(&mut World)) {
    fires(invariant, message, |world| {
        busy(world);
        sabotage(world);
        world.check_ledger(C0, false);
    });
}

#[test]
fn a_second_claim_and_a_result_that_no_run_returned_are_caught() {
    catches("one-accepted-result", "is not queued", |world| claim(world, 1, 9, H1));
    catches("one-accepted-result", "no run", |world| end(world, Outcome::Finished(Exit::Code(0))));
    catches("one-accepted-result", "is running", |world| {
        world.forge(Command::Job(JobCommand::Cancel(JobId::new(1))))
    });
}

#[test]
fn a_lost_job_is_caught() {
    catches("no-job-lost", "has the jobs", |world| {
        world.forge(Command::Job(JobCommand::Submit(vec![crate::Batch::default().submission().unwrap()])))
    });
    catches("no-job-lost", "was acknowledged", |world| {
        world.checkers.queue.check_job_reply(
            &mut world.cx.findings,
            C0,
            &Ok(Reply::Submitted(vec![JobId::new(9)])),
        )
    });
    catches("no-job-lost", "not revoked", |world| {
        world.forge(Command::Job(JobCommand::Condemn(JobId::new(3))))
    });
}

#[test]
fn a_stale_token_that_is_honoured_is_caught() {
    catches("no-stale-token", "has the token", |world| end(world, Outcome::Withdrawn));
    catches("no-stale-token", "twice", |world| claim(world, 3, 2, H1));
    catches("no-stale-token", "to be read", |world| {
        world.say("cancel-job back=2");
        let peer = world.machines[H0].id();
        let blob = Blob::of(b"x");
        let fence = Some(Fence::new(2));
        let request = Request::Blob(BlobRequest::MayRead { peer, blob, fence });
        world.checkers.queue.claims.note_call(CallId(99), &request);
        world.checkers.queue.claims.check_read(
            &mut world.cx.findings,
            world.operator.controllers(),
            C0,
            CallId(99),
            &Ok(Reply::Done),
        );
    });
}

#[test]
fn too_many_claims_a_second_run_a_needless_expiry_and_a_blob_without_a_quorum_are_caught() {
    catches("concurrency-holds", "beside 2 others", |world| claim(world, 3, 9, H0));
    catches("attempts-are-charged", "twice", |world| {
        let run = world.machines[H0].runtime.instances_mut().remove(&Fence::new(2)).unwrap();
        world.launch(H0, run.assignment, 2);
    });
    catches("healthy-work-stays", "given up", |world| end(world, Outcome::LeaseExpired));
    catches("blobs-reach-a-quorum", "on 0 of 1", |world| {
        world.forge(Command::Blob(BlobCommand::Stored { blob: Blob::of(b"x"), holders: Default::default() }))
    });
}

#[test]
fn a_job_that_runs_before_those_that_it_waits_for_is_caught() {
    catches("dependencies-come-first", "job 4", |world| {
        world.say("submit after=1");
        claim(world, 4, 9, H1)
    });
}

#[test]
fn a_job_for_a_time_that_is_no_slot_or_has_not_come_is_caught() {
    for (slot_ms, message) in [(1_800_000_000_001, "none of its slots"), (1_800_086_400_000, "has not come")]
    {
        fires("one-job-for-a-slot", message, |world| {
            world.say("schedule name=tick every_s=3600 ms=0 overlap=skip catch_up=last");
            world.forge(Command::Schedule(ScheduleCommand::Fire {
                name: Name::lossy("tick"),
                since_ms: slot_ms,
                slot_ms,
            }));
        });
    }
}

#[test]
fn a_second_cluster_and_a_member_without_the_secret_are_caught() {
    let broken = |sabotage: fn(&mut World)| {
        let mut world = World::new(&Setup::new(1).controllers(3).stranger().members(), false);
        world.boot_all();
        world.wait(5);
        assert_eq!(world.violation(), None);
        sabotage(&mut world);
        world.wait(5);
        world.violation().expect("nothing fired").invariant.clone()
    };
    assert_eq!(broken(|world| world.forge(Command::Admit(world.machines[3].id()))), "admitted-by-secret");
    let found_another = |world: &mut World| {
        world.checkers.formation.set_list(vec!["x0".into()]);
        world.relist(3);
    };
    assert_eq!(broken(found_another), "one-cluster");
}

#[test]
fn a_host_that_is_sent_to_one_without_the_blob_is_caught() {
    catches("peers-have-the-blob", "without it", |world| {
        let asker =
            Asker { node: H0, id: world.machines[H0].id(), fence: Fence::new(2), blob: Blob::of(b"x") };
        let reply = Ok(Reply::Sharers(vec![(world.machines[H1].id(), Vec::new())]));
        world.introductions.expect(CallId(99), asker);
        world.introductions.on_reply(&mut world.cx.findings, CallId(99), &reply);
    });
}
