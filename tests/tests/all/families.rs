//! Jobs that submit jobs or wait for them, as real processes and handlers on a host that is no controller.

use moorline::{BoxError, ErrorCode, JobError, JobType, Node};
use moorline_tests::{column, until_eq};
use serde_json::json;

use crate::support::*;

#[test]
fn a_process_submits_what_it_declares_and_nothing_else() {
    let fleet = fleet();
    let (controller, [_host]) = fleet.cluster(["--concurrency 1"]);
    let script = format!(
        r#"m={}
        head -c 100000 /dev/zero | $m job submit --name part --input - --wait -- sh -c 'cat $MOORLINE_INPUT $MOORLINE_INPUT >$MOORLINE_OUTPUT' 2>/dev/null
        $m job output 2 | wc -c
        for refused in 'job submit --name other -- true' 'nodes' '--stale nodes' 'job show 3' 'down'; do $m --json $refused; done
        MOORLINE_PLANE=$(echo $MOORLINE_PLANE | sed 's/^./0/; s/^0./00/; s/^00.../00000/') $m --json job show 2"#,
        fleet.program().display()
    );
    let output = shell_job(&fleet, &controller, &script, json!({"may_submit": ["part"]}));
    let lines = Vec::from_iter(output.lines());
    assert_eq!(lines[0], "200000");
    let codes = lines[1..]
        .iter()
        .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["error"]["code"].clone());
    assert_eq!(
        Vec::from_iter(codes),
        ["forbidden", "forbidden", "forbidden", "not-found", "forbidden", "forbidden"]
    );
    assert_eq!(controller.json("job show 2")["parent"], 1);
}

#[test]
fn a_process_is_given_the_results_that_it_waited_for_and_fails_with_them() {
    let fleet = fleet();
    let (controller, [_host]) = fleet.cluster([""]);
    let submit = |script: &str, after: &[u32]| {
        fleet.write(
            "job.json",
            json!({"command": ["sh", "-c", format!("({script}) >$MOORLINE_OUTPUT")], "after": after})
                .to_string(),
        );
        controller.json("job submit job.json");
    };
    submit("sleep 0.3; echo small", &[]);
    submit("yes | head -c 10000", &[]);
    submit("wc -c <$MOORLINE_AFTER/000; cat $MOORLINE_AFTER/001", &[2, 1]);
    assert_eq!(controller.json("job output 3")["output"], "10000\nsmall\n");
    submit("sleep 0.3; false", &[]);
    submit("true", &[3, 4]);
    until_eq(vec!["4", "5"], || column(&controller.json("job ls --state failed"), "id"));
    assert_eq!(controller.json("job show 5")["reason"], "job 4, which it waited for, failed");
}

#[tokio::test]
async fn large_bytes_travel_as_they_are_between_a_parent_and_its_child_on_a_host() {
    const PARENT: JobType<usize, Vec<u8>> = JobType::new("parent").bytes_out();
    const REVERSE: JobType<Vec<u8>, Vec<u8>> = JobType::new("reverse").bytes_in().bytes_out();
    let dir = tempfile::tempdir().unwrap();
    let controller =
        Node::controller(dir.path().join("c")).no_host().listen("127.0.0.1:0").start().await.unwrap();
    let plane = controller.plane();
    let host = Node::host(dir.path().join("h"))
        .join(plane.invite().await.unwrap().token)
        .concurrency(1)
        .handler(REVERSE, async |_, bytes| Ok(bytes.into_iter().rev().collect()))
        .handler(PARENT, async |ctx, size| {
            let bytes = Vec::from_iter((0..size).map(|at| at as u8));
            Ok(ctx.plane().submit(REVERSE.job(&bytes)).await?.result().await?)
        });
    let _host = host.start().await.unwrap();

    let job = plane.submit(PARENT.job(&3_000_000).may_submit("reverse")).await.unwrap();
    assert!(job.result().await.unwrap().into_iter().eq((0..3_000_000).rev().map(|at| at as u8)));
    assert_eq!(job.info().await.unwrap().output_bytes, Some(3_000_000));
    let undeclared = plane.submit(PARENT.job(&3_000_000)).await.unwrap().result().await.unwrap_err();
    assert_has(undeclared.message(), &["may_submit"]);
}

#[derive(Debug)]
struct Outer(std::num::ParseIntError);

impl std::fmt::Display for Outer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("cannot read the row")
    }
}

impl std::error::Error for Outer {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0)
    }
}

fn read_row() -> Result<(), BoxError> {
    Ok("x".parse::<u8>().map(drop).map_err(Outer)?)
}

#[tokio::test]
async fn the_errors_of_handlers_and_tasks_keep_their_sources() {
    const ROW: JobType<(), ()> = JobType::new("row");
    let dir = tempfile::tempdir().unwrap();
    let node = Node::controller(&dir)
        .handler(ROW, async |_, ()| Ok::<_, JobError>(read_row()?))
        .task("rows", async |_| read_row());
    let node = node.start().await.unwrap();
    let of_handler = node.plane().submit(ROW.job(&())).await.unwrap().result().await.unwrap_err();
    let of_task = node
        .plane()
        .submit(moorline::Job::from(moorline::Workload::task("rows")))
        .await
        .unwrap()
        .result()
        .await
        .unwrap_err();
    for error in [of_handler, of_task] {
        assert_eq!(error.code(), ErrorCode::Failed);
        assert_has(error.message(), &["cannot read the row: invalid digit"]);
    }
}
