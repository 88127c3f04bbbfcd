//! Any peer file is refused, or means the same in its normal form.
#![no_main]

use moorline::read_peers;
use moorline_fuzz::file;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(peers) = read_peers(file(bytes)) {
        assert_eq!(read_peers(file(&serde_json::to_vec(&peers).expect("they serialize"))), Ok(peers));
    }
});
