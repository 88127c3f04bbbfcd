//! Plants bugs throughout the kernel and the log, and reports those that the simulator misses.
//!
//! ```sh
//! cargo run --package moorline-mutants -- [PART_OF_A_PATH]...
//! ```
//!
//! Every bug is compiled into one copy of the source, behind a switch, so there is one build and not one for each. The
//! copy and its build are kept in `target/mutants`.

mod plant;

use std::error::Error;
use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode};

use self::plant::plant;

const PLANTED: [&str; 2] = ["kernel/src/", "raft/src/"];
/// They encode, parse and word things, and decide nothing.
const LEFT_ALONE: [&str; 3] = ["kernel/src/base/", "kernel/src/format/", "kernel/src/api/"];

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let copy = root.join("target/mutants");
    let listed = Command::new("git").args(["ls-files", "-z"]).current_dir(&root).output()?;
    let mut bugs = Vec::new();
    for path in String::from_utf8(listed.stdout)?.split_terminator('\0') {
        let mut bytes = fs::read(root.join(path))?;
        let is_in = |folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
        let decides = is_in(&PLANTED) && !is_in(&LEFT_ALONE);
        if decides && path.ends_with(".rs") && !path.ends_with("tests.rs") {
            bytes = plant(path, str::from_utf8(&bytes)?, &mut bugs)?.into();
        }
        if path == "kernel/src/lib.rs" {
            bytes = [
                &b"#![allow(warnings)]"[..],
                &bytes,
                b"pub mod planted; extern crate self as moorline_kernel;",
            ]
            .concat();
        }
        update(&copy.join(path), &bytes)?;
    }
    update(&copy.join("kernel/src/planted.rs"), include_bytes!("../planted/switch.rs"))?;
    update(&copy.join("sim/examples/hunt.rs"), include_bytes!("../planted/hunt.rs"))?;
    update(&copy.join("bugs.txt"), bugs.join("\n").as_bytes())?;
    let hunt = Command::new("cargo")
        .args("run --profile bench --package moorline-sim --example hunt --".split(' '))
        .args(std::env::args().skip(1))
        .current_dir(&copy)
        .status()?;
    Ok(if hunt.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A file that has not changed is left as it is, so that cargo does not build it again.
fn update(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    if fs::read(path).is_ok_and(|old| old == bytes) {
        return Ok(());
    }
    fs::create_dir_all(path.parent().expect("it is a file"))?;
    fs::write(path, bytes)
}
