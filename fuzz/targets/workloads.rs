//! Any workload file is refused, or means the same in its normal form. The reader of job files gets it too.
#![no_main]

use moorline::{read_jobs, read_workloads};
use moorline_fuzz::file;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = file(bytes);
    let _ = read_jobs(&path);
    if let Ok(workloads) = read_workloads(path) {
        assert_eq!(
            read_workloads(file(&serde_json::to_vec(&workloads).expect("they serialize"))),
            Ok(workloads)
        );
    }
});
