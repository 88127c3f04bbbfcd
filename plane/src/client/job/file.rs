//! Reads jobs from TOML or JSON, with a workload's keys.

use std::path::Path;

use moorline_kernel::base::{Error, Name};
use moorline_kernel::model::{JobId, RestartPolicy, RuntimeKind, Spec};

use crate::client::content::Content;
use crate::client::workload::file::{Contents, conclude, read_each};
use crate::client::workload::keys;
use crate::client::workload::values::versioned;
use crate::files::key;
use crate::files::reader::{Field, Reader, set};
use crate::files::shape::{self, Described, Shape};
use crate::{Job, Workload};

const OWN: [Described; 8] = [
    ("after", Shape::Each(&Shape::Count), "The jobs that must succeed first, by number"),
    ("type", Shape::Word, "A type of job that hosts have a handler for"),
    ("attempts", Shape::Count, "How often it may be tried"),
    ("timeout", Shape::Word, "How long one attempt may take"),
    ("delay", Shape::Word, "How long it waits before its first attempt"),
    ("key", Shape::Word, "A job with the same key is not submitted twice"),
    ("input", Shape::Word, "Its input"),
    ("input_file", Shape::Text, "The file that has its input"),
];

/// The keys of a job, for the schema.
pub(crate) fn described() -> Vec<Described> {
    let mut keys = key::describe(keys::WORKLOAD);
    keys.retain(|(name, ..)| !["after", "move_after", "actors", "shards", "update"].contains(name));
    [keys, OWN.into()].concat()
}

/// Reads a job file: TOML or JSON, with one job at the top level or several under `job`. This blocks. The error lists
/// every problem with its line.
///
/// ```
/// # async fn example(plane: moorline::Plane) -> moorline::Result<()> {
/// let handles = plane.submit_all(moorline::read_jobs("nightly.toml")?).await?;
/// # Ok(()) }
/// ```
pub fn read_jobs(path: impl AsRef<Path>) -> Result<JobFile, Error> {
    read_each(path.as_ref(), "job", |table, reader| {
        let fields = reader.table(table);
        job(table, &fields, &[], reader)
    })
    .map(JobFile)
}

/// The jobs that [`read_jobs`] found, in the file's order. There is at least one.
#[derive(Clone, Debug)]
pub struct JobFile(Contents<Job>);

impl JobFile {
    /// The jobs, without taking them.
    pub fn jobs(&self) -> &[Job] {
        &self.0.items
    }

    /// Whether the file spells its jobs as a list, if only of one.
    pub fn is_list(&self) -> bool {
        self.0.is_list
    }
}

impl IntoIterator for JobFile {
    type Item = Job;
    type IntoIter = std::vec::IntoIter<Job>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.items.into_iter()
    }
}

/// `others` are the keys of the table that the caller reads itself.
pub(crate) fn job(table: Field, fields: &[Field], others: &[&str], reader: &mut Reader) -> Option<Job> {
    let before = reader.count();
    let known = [&key::names(keys::WORKLOAD)[..], &shape::names(&OWN), others].concat();
    let mut job = Job::from(Workload::from_spec(Spec::new(Name::lossy("job"), RuntimeKind::Process)));
    job.workload.spec.template_mut().restart.policy = RestartPolicy::Never;
    for field in keys::in_order(fields.to_vec()) {
        let line = field.item.line;
        match field.key {
            key if others.contains(&key) => {}
            "type" => {
                job.is_json = true;
                keys::set_runtime(&mut job.workload, versioned(field, reader, RuntimeKind::handler));
            }
            "after" => {
                let ids = reader.some(field).into_iter().filter_map(|id| reader.whole(id, "a job's number"));
                job = ids.map(JobId::new).fold(job, Job::after);
            }
            "attempts" => job.order.attempts = reader.count_of(field),
            "timeout" => job.order.timeout = reader.duration(field),
            "delay" => set(&mut job.order.delay, reader.duration(field)),
            "key" => job.order.key = reader.word(field),
            "input" | "input_file" if job.input.is_some() => {
                reader.problem(line, "give only one of `input` and `input_file`")
            }
            "input" => job.input = reader.word(field).map(|text| Content::Bytes(text.into_bytes().into())),
            "input_file" => job.input = reader.path(field).map(Content::File),
            "replicas"
                if reader.whole(field, "1, since a job runs once") == Some(1)
                    || reader.has_problem_on(line) => {}
            "replicas" => {
                reader.problem(line, "a job runs once; list it under [[job]] as often as it is wanted")
            }
            "move_after" => {
                reader.problem(line, "a job's host may be silent for its `lease`; set that instead")
            }
            "actors" | "shards" => {
                reader.problem(line, "a job has no actors; it can call those that it `connects_to`")
            }
            "update" => reader.problem(line, "a job is never updated"),
            _ => keys::read(field, &mut job.workload, &known, reader),
        }
    }
    keys::combine(fields, &mut job.workload);
    let whole = reader.count() == before;
    let Workload { spec, package, source, .. } = &mut job.workload;
    if fields.iter().all(|field| field.key != "name") {
        let own = if let RuntimeKind::Task(name, _) | RuntimeKind::Handler(name, _) = &spec.template.runtime {
            Some(name)
        } else {
            None
        };
        let name = own.or(package.as_ref().map(|package| &package.reference.head.name)).cloned();
        set(&mut spec.name, name.or(source.as_ref().map(|source| Name::lossy(source.origin.short_name()))));
    }
    let mut problems = [spec.template.job_problems(), job.order.problems()].concat();
    if spec.template.restart.policy != RestartPolicy::Never {
        problems.push(("restart", "a job is not restarted; give it `attempts`".into()));
    }
    conclude(
        table,
        fields,
        &["command", "package", "image", "type", "task", "runtime"],
        whole,
        problems,
        reader,
    );
    (reader.count() == before).then_some(job)
}
