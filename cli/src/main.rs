fn main() -> std::process::ExitCode {
    moorline_cli::main()
}
