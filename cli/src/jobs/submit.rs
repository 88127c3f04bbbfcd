//! `job submit`.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use moorline::{Error, ErrorCode, Job, JobId, Package, Result, parse_duration, parse_size, read_jobs};

use super::batch::Batch;
use crate::label::label;
use crate::output::io_error;

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true))]
#[command(
    override_usage = "moorline job submit [OPTIONS] [FILE | --package <FILE> | --image <IMAGE> | --type <NAME>] [-- <CMD>...]"
)]
pub struct Submit {
    /// A job file, with a workload's keys. Flags go over it
    #[arg(group = "what", conflicts_with_all = ["package", "image", "job_type"])]
    file: Option<PathBuf>,
    /// The command or, for anything else, further arguments
    #[arg(last = true, group = "what", value_name = "CMD")]
    command: Vec<String>,
    /// Run this package's entry point
    #[arg(long, group = "what", value_name = "FILE", conflicts_with = "job_type")]
    package: Option<PathBuf>,
    /// Run a container from this image or archive. CMD replaces the image's command
    #[arg(long, group = "what", conflicts_with_all = ["package", "job_type"])]
    image: Option<String>,
    /// Run the handler that hosts have registered for this type. Its input is JSON
    #[arg(long = "type", group = "what", value_name = "NAME")]
    job_type: Option<String>,
    /// Show its log as it is written, and exit with 0 only if it succeeds. Interrupting this cancels nothing
    #[arg(long)]
    pub wait: bool,
    /// How often it may be claimed. Giving this also has a command that fails tried again [default: 3]
    #[arg(long, value_name = "N")]
    attempts: Option<u32>,
    /// Stop an attempt that has run for this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Do not start it for this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    delay: Option<Duration>,
    /// Wait until this job has succeeded, and find its output in the directory MOORLINE_AFTER. Repeatable
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after: Vec<JobId>,
    /// A job that it may submit in turn: the name of a command, or a type. Repeatable
    #[arg(long, value_name = "NAME")]
    may_submit: Vec<String>,
    /// An idempotency key: while a job with it is kept, that one is returned
    #[arg(long)]
    key: Option<String>,
    /// A name, which other jobs may have too. Those of one name share MOORLINE_CACHE
    #[arg(long)]
    name: Option<String>,
    /// Its input, which a process finds in the file MOORLINE_INPUT. `-` is standard input
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// A variable. Repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// A secret, in a variable. Repeatable
    #[arg(long, value_name = "KEY=SECRET", value_parser = label)]
    secret: Vec<(String, String)>,
    /// Cores to reserve
    #[arg(long, value_name = "N")]
    cpu: Option<f64>,
    /// Memory to reserve
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// A share of one GPU, or a whole number of them
    #[arg(long, value_name = "N")]
    gpu: Option<f64>,
    /// A rule that its host must meet, such as "os == linux". Repeatable
    #[arg(long, value_name = "RULE")]
    require: Vec<String>,
    /// Higher goes first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// How long its host may be silent before the attempt is lost [default: the cluster's lease]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    lease: Option<Duration>,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
}

impl Submit {
    pub(super) fn jobs(&self) -> Result<Batch<Job>> {
        let one = |job| Batch { items: vec![job], is_list: false };
        let Batch { items: jobs, is_list } = match (&self.file, &self.package, &self.job_type) {
            (Some(file), ..) => read_file(file)?,
            (_, Some(package), _) => one(Job::package(&Package::open(package)?)),
            (_, _, Some(name)) => one(Job::of_type(name)),
            _ if let Some(image) = &self.image => one(Job::image(image)),
            _ => one(Job::command([""; 0])),
        };
        if self.key.is_some() && jobs.len() > 1 {
            return Err(Error::new(
                ErrorCode::Invalid,
                "--key names one job; give each job in the file a `key` of its own",
            ));
        }
        // A pipe can be read only once, and a file is read twice.
        let piped = self.input.as_ref().filter(|path| {
            path.as_os_str() == "-" || path.metadata().is_ok_and(|meta| !meta.is_file() && !meta.is_dir())
        });
        let piped = piped.map(read_pipe).transpose()?.map(Arc::new);
        let adjust = |mut job: Job| {
            job = match (&piped, &self.input) {
                (Some(bytes), _) => job.shared_input(bytes.clone()),
                (None, Some(file)) => job.input_file(file),
                (None, None) => job,
            };
            job = self.attempts.into_iter().fold(job.args(&self.command), Job::attempts);
            job = self.timeout.into_iter().fold(job, Job::timeout);
            job = self.delay.into_iter().fold(job, Job::delay);
            job = self.lease.into_iter().fold(job, Job::lease);
            job = self.after.iter().copied().fold(job, Job::after);
            job = self.may_submit.iter().fold(job, |job, name| job.may_submit(name));
            job = self.key.iter().fold(job, Job::key);
            job = self.name.as_deref().into_iter().fold(job, Job::named);
            job = self.env.iter().fold(job, |job, (key, value)| job.env(key, value));
            job = self.secret.iter().fold(job, |job, (key, name)| job.secret(key, name));
            job = self.require.iter().fold(job, |job, rule| job.require(rule));
            job = self.cpu.into_iter().fold(job, Job::cpu);
            job = self.memory.into_iter().fold(job, Job::memory);
            job = self.gpu.into_iter().fold(job, Job::gpu);
            self.priority.into_iter().fold(job, Job::priority)
        };
        Ok(Batch { items: jobs.into_iter().map(adjust).collect(), is_list })
    }
}

fn read_file(file: &Path) -> Result<Batch<Job>> {
    let jobs = read_jobs(file).map_err(|error| match file.exists() {
        true => error,
        false => Error::new(
            error.code(),
            format!("{error}\na command goes after `--`, as in `moorline job submit -- echo hello`"),
        ),
    })?;
    Ok(Batch { is_list: jobs.is_list(), items: jobs.into_iter().collect() })
}

fn read_pipe(path: &PathBuf) -> Result<Vec<u8>> {
    const LARGEST: u64 = 1 << 30;
    let source: Box<dyn Read> = if path.as_os_str() == "-" {
        Box::new(std::io::stdin())
    } else {
        Box::new(std::fs::File::open(path).map_err(io_error)?)
    };
    let mut bytes = Vec::new();
    match source.take(LARGEST + 1).read_to_end(&mut bytes).map_err(io_error)? as u64 {
        ..=LARGEST => Ok(bytes),
        _ => Err(Error::new(ErrorCode::Limit, "an input from a pipe is at most 1 GiB; give a file")),
    }
}
