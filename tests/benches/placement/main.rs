//! The placement engine on a trace: `engine NODES.csv TASKS.csv` by itself, or `plane NODES.csv TASKS.csv`
//! through a real controller. `docs/performance.md` says where the trace is from.

mod engine;
mod plane;

use moorline_sim::Trace;

fn main() -> Result<(), moorline::Error> {
    let args: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["engine", nodes, tasks] => engine::run(&Trace::read(nodes, tasks)?),
        ["plane", nodes, tasks] => plane::run(Trace::read(nodes, tasks)?)?,
        _ => {
            eprintln!("this needs a trace: cargo bench --bench placement -- engine|plane NODES.csv TASKS.csv")
        }
    }
    Ok(())
}
