//! The last release, for benchmarks to run beside.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// Release 1's optimised binary, which is built first unless it is cached or `MOORLINE_RELEASE_1` names it.
pub fn release_1() -> PathBuf {
    std::env::var_os("MOORLINE_RELEASE_1").map(PathBuf::from).unwrap_or_else(|| {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("build-release-1.sh");
        let built = Command::new(script).arg("release").stderr(Stdio::inherit()).output().expect("it runs");
        assert!(built.status.success(), "release 1 was not built");
        String::from_utf8_lossy(&built.stdout).trim_end().into()
    })
}
