//! Traces, for capacity planning.

use moorline_sim::{TimedTrace, Trace};

const NODES: &str = "sn,cpu_milli,memory_mib,gpu,model\nplain,8000,1024,0,\nsmall,8000,1024,1,V100\nlarge,8000,1024,2,V100-32G\n";
const TASKS: &str = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n\
                     pair,1000,1,2,1000,\n\"a, b\",1000,1,1,600,V100|T4\nrest,1000,1,1,400,\nlate,1,1,1,1,\nwide,8000,1,0,0,\n";

fn read(nodes: impl AsRef<[u8]>, tasks: impl AsRef<[u8]>) -> Result<Trace, moorline::Error> {
    let dir = tempfile::tempdir().unwrap();
    let paths = ["nodes.csv", "tasks.csv"].map(|name| dir.path().join(name));
    std::fs::write(&paths[0], nodes).and_then(|()| std::fs::write(&paths[1], tasks)).unwrap();
    Trace::read(&paths[0], &paths[1])
}

fn packed(trace: Trace) -> String {
    trace.to_csv(&trace.pack())
}

#[test]
fn tasks_are_placed_in_order_on_their_devices_however_the_files_were_saved() {
    let expected = "name,node,gpus\npair,large,0|1\n\"a, b\",small,0\nrest,small,0\nlate,,\nwide,plain,\n";
    let packing = read(NODES, TASKS).unwrap().pack();
    assert_eq!((packing.placed, packing.unplaced, packing.gpu_allocation_percent), (4, 1, 100.0));
    assert_eq!(packed(read(NODES, TASKS).unwrap()), expected);

    let spreadsheet = format!(
        "\u{feff}sep=;\r\n\r\n{};;;;\r\n",
        NODES.replace("sn", "SN").replace(',', " ; ").replace('\n', "\r\n")
    );
    let utf16: Vec<_> = format!("\u{feff}{TASKS}")
        .replace("600", "600.0")
        .replace("400,", "400,nan")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    assert_eq!(packed(read(spreadsheet, utf16).unwrap()), expected);
}

#[test]
fn every_problem_is_named_with_its_file_and_line() {
    let nodes = format!("{NODES}\n\nsmall,1,1,1,x\nhuge,1,1,999,x\n");
    let error = read(nodes, "name,cpu_milli,memory_mib,num_gpu,gpu_milli\na,64.000,1,0,0\nb,1,1,1,0\nc,1\n")
        .unwrap_err();
    for part in [
        "nodes.csv: line 7: there are two nodes called `small`",
        "nodes.csv: line 8: `gpu` must be a whole number from 0 to 128",
        "tasks.csv: line 2: `cpu_milli`",
        "tasks.csv: line 3: it asks for GPUs",
        "tasks.csv: line 4: `memory_mib`",
    ] {
        assert!(error.message().contains(part), "{error}");
    }
    assert!(read(TASKS, NODES).unwrap_err().message().contains("lacks `sn`"));
}

/// Shares that pair up badly, and tasks that can use up a host's CPU before its GPUs.
#[test]
fn packing_wastes_less_than_taking_the_first_host_that_fits() {
    let nodes: String = (0..60).map(|n| format!("n{n},{},65536,4,m\n", [24_000, 64_000][n % 2])).collect();
    let shapes =
        [(2000, 700), (3000, 450), (2000, 300), (14_000, 1000), (4000, 1000), (9000, 0), (3000, 550)];
    let task = |n: usize| shapes[n * n / 3 % 101 % shapes.len()];
    let tasks: String =
        (0..520).map(task).map(|(cpu, gpu)| format!("t,{cpu},1,{},{gpu}\n", u8::from(gpu > 0))).collect();
    let trace = read(
        format!("sn,cpu_milli,memory_mib,gpu,model\n{nodes}"),
        format!("name,cpu_milli,memory_mib,num_gpu,gpu_milli\n{tasks}"),
    )
    .unwrap();
    let first_fit = trace.pack_with(|engine, ask| {
        let hosts: Vec<_> = engine.open_hosts().collect();
        hosts.into_iter().find_map(|node| engine.rate(ask, &mut Default::default(), node).ok())
    });
    let [first_fit, packed] = [first_fit, trace.pack()].map(|packing| 100.0 - packing.gpu_allocation_percent);
    assert!(packed < first_fit / 2.0, "{packed} against {first_fit}");
}

#[test]
fn a_row_of_totals_is_no_machine() {
    let nodes = |rows: &str| {
        read(format!("sn,cpu_milli,memory_mib,gpu,model\na,8,8,1,T4\nb,8,8,1,T4\n{rows}"), TASKS)
    };
    for totals in ["Total,16,16,2,", "Grand total:,16,16,999,", "Gesamt,16,16,2,T4", "all,16,16,2,"] {
        assert!(
            nodes(totals).unwrap_err().message().contains("line 4: this looks like a row of totals"),
            "{totals}"
        );
    }
    assert!(nodes("c,8,8,1,T4\nd,8,8,1,T4\nfleet,32,32,4,T4").is_err());
    assert!(nodes("large,16,16,2,T4").is_ok() && nodes("total-3,8,8,1,T4").is_ok());
}

fn read_timed(tasks: &str) -> Result<TimedTrace, moorline::Error> {
    let dir = tempfile::tempdir().unwrap();
    let paths = ["nodes.csv", "tasks.csv"].map(|name| dir.path().join(name));
    std::fs::write(&paths[0], "sn,cpu_milli,memory_mib,gpu,model\nn,8000,1024,2,m\n").unwrap();
    std::fs::write(&paths[1], tasks).unwrap();
    TimedTrace::read(&paths[0], &paths[1])
}

const TIMED: &str = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time\n";

#[test]
fn a_replay_has_tasks_wait_for_those_that_leave_and_lets_small_ones_pass() {
    let tasks = "small,1,1,1,500,20,30\nfirst,1,1,1,1000,0,100\npair,1,1,2,1000,10,60\nhuge,1,1,4,1000,5,6\nlast,1,1,1,1,120,121\n";
    let replay = read_timed(&format!("{TIMED}{tasks}")).unwrap().replay();
    // `pair` waits from 10 to 100, and then keeps `last` waiting from 120 to 150.
    let device_seconds = 90.0 + 5.0 + 2.0 * 30.0;
    for waits in [replay.moorline, replay.best_fit] {
        assert_eq!((waits.placed, waits.unplaced, waits.waited), (4, 1, 2));
        assert_eq!((waits.mean_wait_seconds, waits.p99_wait_seconds), (30.0, 90));
        assert_eq!(waits.gpu_allocation_percent, Some(device_seconds * 100.0 / 240.0));
    }
}

#[test]
fn only_a_replay_needs_times_and_it_names_what_is_wrong_with_them() {
    assert!(read_timed(TASKS).unwrap_err().message().contains("lacks `creation_time`"));
    let tasks = format!("{TIMED}a,1,1,0,0,9,8\nb,1,1,0,0,monday,8\n");
    let error = read_timed(&tasks).unwrap_err();
    for part in ["line 2: `deletion_time` is before", "line 3: `creation_time` must be a whole number"] {
        assert!(error.message().contains(part), "{error}");
    }
    assert_eq!(read(NODES, tasks).unwrap().pack().placed, 2);
    assert_eq!(read_timed(TIMED).unwrap().replay().moorline.mean_wait_seconds.to_string(), "0");
}
