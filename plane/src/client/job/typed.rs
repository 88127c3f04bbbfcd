//! Typed jobs: a name, and how the input and the result travel.

use moorline_kernel::base::{Error, ErrorCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fmt;

use super::{Decode, Job};
use crate::client::json;
use crate::client::workload::BeforeUpdate;

/// The name of a kind of job, with the types of its input and its result. Hosts give it a
/// [handler](crate::NodeBuilder::handler), and anyone with a [`Plane`](crate::Plane) submits it.
///
/// ```
/// use moorline::{JobType, Node};
///
/// const LENGTH: JobType<String, usize> = JobType::new("length");
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let state = tempfile::tempdir()?;
/// let node = Node::controller(&state).handler(LENGTH, |_, text| async move { Ok(text.len()) }).start().await?;
/// let job = node.plane().submit(LENGTH.job(&"moor".into())).await?;
/// assert_eq!(job.result().await?, 4);
/// # Ok(node.stop_all().await?) }
/// ```
pub struct JobType<I, O> {
    name: &'static str,
    version: u32,
    input: Codec<I>,
    output: Codec<O>,
}

/// How a value travels.
pub(crate) enum Codec<T> {
    Json,
    /// `T` is `Vec<u8>`, which these functions prove.
    Bytes {
        write: fn(&T) -> Vec<u8>,
        read: Decode<T>,
    },
}

impl<I, O> JobType<I, O> {
    /// The type with this name. Its input and its result travel as JSON.
    pub const fn new(name: &'static str) -> Self {
        Self { name, version: 1, input: Codec::Json, output: Codec::Json }
    }

    /// Gives it another version than 1. A job goes only to hosts that have a handler for its version, so raise this
    /// when the input or the result changes. Keep the old handler beside the new until its jobs are done.
    #[must_use]
    pub const fn version(self, version: u32) -> Self {
        Self { version, ..self }
    }

    /// Its name.
    pub const fn name(self) -> &'static str {
        self.name
    }

    pub(crate) fn full_name(self) -> String {
        if self.version == 1 { self.name.into() } else { format!("{}@{}", self.name, self.version) }
    }

    pub(crate) fn codecs(self) -> (Codec<I>, Codec<O>) {
        (self.input, self.output)
    }
}

impl BeforeUpdate {
    /// For a task, or for actors: a job of this type.
    pub fn job<O>(job_type: JobType<(), O>) -> Self {
        Self::of_type(&job_type.full_name())
    }
}

impl<O> JobType<Vec<u8>, O> {
    /// Has the input travel as the bytes that it is. As JSON, it is a list of numbers, of over three times the size.
    #[must_use]
    pub const fn bytes_in(self) -> Self {
        Self { input: Codec::BYTES, ..self }
    }
}

impl<I> JobType<I, Vec<u8>> {
    /// Has the result travel as the bytes that it is.
    #[must_use]
    pub const fn bytes_out(self) -> Self {
        Self { output: Codec::BYTES, ..self }
    }
}

impl<I: Serialize, O: DeserializeOwned> JobType<I, O> {
    /// A job with this input. It has the type's name.
    pub fn job(self, input: &I) -> Job<O> {
        let mut job = Job::of_type(&self.full_name());
        let unwritable = |error| {
            ErrorCode::Invalid
                .with(format!("the input of `{}` cannot be written as JSON: {error}", self.name))
        };
        let input = job.workload.mistakes.note(self.input.write(input).map_err(unwritable));
        let Job { workload, order, input, .. } = job.input(input.unwrap_or_default());
        Job { workload, order, input, is_json: matches!(self.input, Codec::Json), decode: self.decode() }
    }
}

impl<I, O: DeserializeOwned> JobType<I, O> {
    pub(crate) fn decode(self) -> Decode<O> {
        match self.output {
            Codec::Bytes { read, .. } => read,
            Codec::Json => |bytes| Codec::Json.read(bytes, "the job's result"),
        }
    }
}

impl Codec<Vec<u8>> {
    const BYTES: Self = Self::Bytes { write: Vec::clone, read: Ok };
}

impl<T> Codec<T> {
    pub fn write(self, value: &T) -> Result<Vec<u8>, serde_json::Error>
    where
        T: Serialize,
    {
        match self {
            Self::Json => json::encode(value),
            Self::Bytes { write, .. } => Ok(write(value)),
        }
    }

    pub fn read(self, bytes: Vec<u8>, what: &str) -> Result<T, Error>
    where
        T: DeserializeOwned,
    {
        match self {
            Self::Json => serde_json::from_slice(if bytes.is_empty() { b"null" } else { &bytes })
                .map_err(|error| ErrorCode::Incompatible.with(format!("{what} is of another type: {error}"))),
            Self::Bytes { read, .. } => read(bytes),
        }
    }
}

impl<T> Clone for Codec<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Codec<T> {}

impl<I, O> Clone for JobType<I, O> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<I, O> Copy for JobType<I, O> {}

impl<I, O> fmt::Debug for JobType<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("JobType").field(&self.full_name()).finish()
    }
}
