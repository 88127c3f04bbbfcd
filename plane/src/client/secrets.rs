use std::fmt::Display;

use moorline_kernel::api::{DataKeyInfo, NewSecret, Request, SecretInfo, SecretRequest};
use moorline_kernel::base::{Error, ErrorCode, Plain};

use super::{Pauses, Plane, ask};

/// A value to store, and on what terms. Mistakes are reported when it is set.
///
/// `Debug` does not show the value, which is zeroed when this is dropped.
///
/// ```
/// # async fn example(plane: moorline::Plane) -> moorline::Result<()> {
/// use moorline::{Secret, Workload};
///
/// plane.set_secret(Secret::new("db/password", "hunter2").only_for(["db"])).await?;
/// plane.apply(Workload::task("db").secret("PASSWORD", "db/password")).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Secret {
    name: String,
    value: Plain,
    if_revision: Option<u64>,
    workloads: Option<Vec<String>>,
    hosts: Option<Vec<String>>,
    roll: bool,
}

impl Secret {
    /// `name` is `scope/name`, or a name alone. The value is 1 byte to 64 KiB. The secret keeps the limits that
    /// it has, unless others are given.
    pub fn new(name: &str, value: impl Into<Vec<u8>>) -> Self {
        Self {
            name: name.into(),
            value: value.into().into(),
            if_revision: Default::default(),
            workloads: Default::default(),
            hosts: Default::default(),
            roll: Default::default(),
        }
    }

    /// Fails with `conflict` unless the secret is at this revision. 0 says that it must have no value.
    pub fn if_revision(self, revision: u64) -> Self {
        Self { if_revision: Some(revision), ..self }
    }

    /// Only these workloads may have it. An empty list lifts the limit.
    pub fn only_for(self, workloads: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { workloads: Some(workloads.into_iter().map(Into::into).collect()), ..self }
    }

    /// Only these hosts may have it, by the keys that they have now. An empty list lifts the limit.
    pub fn only_on(self, nodes: impl IntoIterator<Item = impl Display>) -> Self {
        Self { hosts: Some(nodes.into_iter().map(|node| node.to_string()).collect()), ..self }
    }

    /// Also replaces the instances that name it, under their workloads' update limits. Otherwise each
    /// keeps the value that it has.
    pub fn roll(self, roll: bool) -> Self {
        Self { roll, ..self }
    }

    fn checked(self) -> Result<NewSecret, Error> {
        let Self { name, value, if_revision, workloads, hosts, roll } = self;
        let workloads = workloads.map(|names| names.iter().map(|name| name.parse()).collect()).transpose()?;
        Ok(NewSecret { name: name.parse()?, value, if_revision, workloads, hosts, roll })
    }
}

/// No call gives a value back. Only an instance that [names](crate::Workload::secret) a secret gets it.
impl Plane {
    /// Stores a secret.
    pub async fn set_secret(&self, secret: Secret) -> Result<SecretInfo, Error> {
        self.one_secret(SecretRequest::Set(vec![secret.checked()?])).await
    }

    /// Stores up to 32 secrets: all of them, or none.
    pub async fn set_secrets(
        &self,
        secrets: impl IntoIterator<Item = Secret>,
    ) -> Result<Vec<SecretInfo>, Error> {
        let secrets = secrets.into_iter().map(Secret::checked).collect::<Result<_, _>>()?;
        ask!(self, Request::Secret(SecretRequest::Set(secrets)), Secrets)
    }

    /// Removes a secret's value, perhaps only if it is at a revision. Its limits stay. Fails with `conflict` while a workload
    /// or an unfinished job names it.
    pub async fn remove_secret(&self, name: &str, if_revision: Option<u64>) -> Result<SecretInfo, Error> {
        self.one_secret(SecretRequest::Remove { name: name.parse()?, if_revision, force: false }).await
    }

    /// Removes it even if it is in use. Each host that is connected erases its copy. What runs is left alone, and nothing
    /// starts with the value again.
    pub async fn force_remove_secret(
        &self,
        name: &str,
        if_revision: Option<u64>,
    ) -> Result<SecretInfo, Error> {
        self.one_secret(SecretRequest::Remove { name: name.parse()?, if_revision, force: true }).await
    }

    /// One secret with its receipts, whether or not it has a value.
    pub async fn secret(&self, name: &str) -> Result<SecretInfo, Error> {
        self.one_secret(SecretRequest::Show(name.parse()?)).await
    }

    /// The secrets that have a value, by scope and name.
    pub async fn secrets(&self) -> Result<Vec<SecretInfo>, Error> {
        ask!(self, Request::Secret(SecretRequest::List), Secrets)
    }

    /// Moves everything that is encrypted to a new generation of the data key, and returns once the earlier
    /// ones are gone. No value changes. Dropping the future does not stop the rotation.
    pub async fn rotate_data_key(&self) -> Result<DataKeyInfo, Error> {
        let asked = ask!(self, Request::Secret(SecretRequest::Rotate), Vault)?;
        let mut pauses = Pauses::new();
        loop {
            match self.data_key().await? {
                info if info.oldest_generation >= asked.generation => return Ok(info),
                _ => pauses.next().await,
            }
        }
    }

    /// The data key's generations.
    pub async fn data_key(&self) -> Result<DataKeyInfo, Error> {
        ask!(self, Request::Secret(SecretRequest::DataKey), Vault)
    }

    async fn one_secret(&self, request: SecretRequest) -> Result<SecretInfo, Error> {
        ask!(self, Request::Secret(request), Secrets)?
            .pop()
            .ok_or_else(|| ErrorCode::Incompatible.with("the answer is empty"))
    }
}
