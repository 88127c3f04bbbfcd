//! The `moorline` command, built in this crate so that cargo hands its path to the tests and keeps it fresh.

fn main() -> std::process::ExitCode {
    moorline_cli::main()
}
