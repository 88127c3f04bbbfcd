use std::sync::Arc;
use std::time::Duration;

use moorline::{Error, Workload};
use moorline_kernel::base::{Digest, Identity, Name};
use moorline_kernel::model::{
    Blob, Container, Image, ImageConfig, JobKind, Layer, Order, PackageManifest, PackageRef, Packed, Payload,
    RuntimeKind, Submission, Template, Variant,
};
use serde::{Deserialize, Serialize};

/// Jobs that are submitted together, in the few terms that scenarios vary. Fields left out of a file take their
/// defaults. A host runs two jobs at once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Batch {
    /// Their name. Hosts with odd numbers refuse those called `picky`.
    pub name: String,
    /// How many; 0 means 1.
    pub count: u32,
    /// How long each run takes.
    pub ms: u32,
    /// How each run ends.
    pub conduct: Conduct,
    /// For a handler instead of a process.
    pub handler: bool,
    /// Reserved cores, of a host's four.
    pub cpu: u32,
    /// Their priority.
    pub priority: i32,
    /// They may preempt.
    pub preempt: bool,
    /// If not 0, their attempts.
    pub attempts: u32,
    /// If not 0, their lease.
    pub lease_s: u32,
    /// If not 0, their timeout.
    pub timeout_s: u32,
    /// Their delay.
    pub delay_s: u32,
    /// If not empty, the start of each one's idempotency key.
    pub key: String,
    /// If not empty, the secret that they name.
    pub secret: String,
    /// If not empty, their package. One whose name starts with `b` is signed by `bob`, and any other by `alice`, who
    /// is the only signer that `h2` trusts. A host's cache holds two.
    pub package: String,
    /// If not empty, a rule that their host must meet, written without spaces.
    pub require: String,
    /// Their input is a blob.
    pub large_input: bool,
    /// So is their output.
    pub large_output: bool,
    /// Their output is as large as one can be.
    pub huge_output: bool,
    /// They wait for so many of the latest jobs.
    pub after: u32,
    /// Each submits so many children, and ends when those have.
    pub children: u32,
    /// So many further generations do the same.
    pub generations: u32,
}

/// How a simulated job's runs end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Conduct {
    /// With an output that names the claim.
    #[default]
    Succeed,
    /// With the code 1.
    Fail,
    /// The first attempt with an error that is passing, and the others well.
    Stumble,
    /// Rate-limited for a second, every time.
    Throttled,
    /// With its machine's power, which returns after a second.
    KillHost,
}

/// What every simulated package takes of a cache.
pub(crate) const PACKAGE_BYTES: u64 = 8192;

pub(crate) fn signer(name: &str) -> Identity {
    Identity::from_secret(blake3::hash(name.as_bytes()).as_bytes())
}

/// Gives the template the package with this name or, if that begins with `image`, an image. All images share a layer.
pub(crate) fn set_code(template: &mut Template, name: &str) {
    if name.starts_with("image") {
        let layer = |name: &str| {
            let blob = Blob::of(name.as_bytes());
            Layer { digest: blob.digest, diff_id: blob.digest, blob, bytes: PACKAGE_BYTES / 2 }
        };
        let variant = Variant { config: ImageConfig::default(), layers: vec![layer("base"), layer(name)] };
        let image = Image {
            name: name.into(),
            digest: code_id(name),
            variants: [(Name::lossy("x86_64"), variant)].into(),
        };
        template.process_mut().container = Some(Box::new(Container::new(image)));
    } else if !name.is_empty() {
        template.package = Some(package(name));
    }
}

/// What revokes it.
pub(crate) fn code_id(name: &str) -> Digest {
    if name.starts_with("image") {
        Digest::of("moorline/simulated-image/1", &name)
    } else {
        package(name).head.id()
    }
}

fn package(name: &str) -> Arc<PackageRef> {
    let file = Packed::File {
        content: Blob { size: PACKAGE_BYTES / 2, ..Blob::of(name.as_bytes()) },
        executable: true,
    };
    let entries = [(Name::lossy("linux"), "run".into())].into();
    let mut manifest =
        PackageManifest::new(Name::lossy(name), entries, [].into(), vec![("run".into(), file)])
            .expect("it is sound");
    manifest.sign(&signer(if name.starts_with('b') { "bob" } else { "alice" }));
    Arc::new(PackageRef {
        head: manifest.head,
        signatures: manifest.signatures,
        blob: Blob::of(name.as_bytes()),
    })
}

impl Batch {
    pub(crate) fn submission(&self) -> Result<Submission, Error> {
        let seconds = |seconds: u32| Duration::from_secs(seconds.into());
        let conduct = serde_json::json!(self.conduct);
        let mut workload = Workload::process(if self.name.is_empty() { "job" } else { &self.name }, ["sim"])
            .env("SIM_JOB", conduct.as_str().unwrap_or_default())
            .env("SIM_MS", self.ms.to_string())
            .env("SIM_LARGE", self.large_output.to_string())
            .env("SIM_HUGE", self.huge_output.to_string())
            .cpu(self.cpu.into())
            .priority(self.priority)
            .preempt(self.preempt)
            .stop_grace(seconds(3));
        if self.children > 0 {
            let name = if self.handler { "sim".into() } else { workload.name().to_owned() };
            workload = workload
                .env("SIM_CHILDREN", self.children.min(16).to_string())
                .env("SIM_GENERATIONS", self.generations.min(3).to_string())
                .may_submit(&name);
        }
        if !self.secret.is_empty() {
            workload = workload.secret("SECRET", &self.secret);
        }
        if !self.require.is_empty() {
            workload = workload.require(&self.require);
        }
        let mut spec = workload.into_spec()?;
        let template = spec.template_mut();
        template.lease = (self.lease_s > 0).then(|| seconds(self.lease_s));
        match self.handler {
            true => template.runtime = RuntimeKind::Handler(Name::lossy("sim"), None),
            false => set_code(template, &self.package),
        }
        let (kind, order) = JobKind::of(spec);
        let order = |number: u32| Order {
            input: if self.large_input {
                Payload::Blob(Blob::of(&number.to_le_bytes()))
            } else {
                Payload::default()
            },
            attempts: (self.attempts > 0).then_some(self.attempts),
            timeout: (self.timeout_s > 0).then(|| seconds(self.timeout_s)),
            delay: seconds(self.delay_s),
            key: (!self.key.is_empty()).then(|| format!("{}{number}", self.key)),
            ..order.clone()
        };
        let submission = Submission { kind, orders: (0..self.count.clamp(1, 10_001)).map(order).collect() };
        Submission::validate_all(std::slice::from_ref(&submission)).map(|()| submission)
    }
}
