//! Calls about state. The leader encrypts each value before it is proposed, and opens it for its owner.

use super::owner::{Owner, Owners};
use super::store::{StateCommand, StateStore, entry_path};
use crate::api::{Reply, StateRequest};
use crate::base::{DataKey, Encrypted, Entropy, Error, ErrorCode, NodeId, units};
use crate::cluster::{Handling, damaged};
use crate::limits;
use crate::model::{Bytes, EntryName, EntryPath, Fence, Found, KeyWrite, StateBatch, Wanted};

/// A node fills a request to a page. Its last batch may add as much again, and the last write in that all of one key.
const REQUEST_BYTES: usize = 8 * limits::STATE_PAGE_BYTES;

pub(crate) struct StateCall<'a> {
    pub store: &'a StateStore,
    pub owners: Owners<'a>,
    pub key: &'a DataKey,
}

impl StateCall<'_> {
    pub fn handle(
        &self,
        request: StateRequest,
        entropy: &mut Entropy,
    ) -> Result<Handling<StateCommand>, Error> {
        Ok(match request {
            StateRequest::Read { machine, reads } => {
                Handling::Answer(Reply::Found(self.read_page(machine, reads)?))
            }
            StateRequest::Write { machine, batches } => {
                validate(&batches)?;
                let batches =
                    batches.into_iter().map(|batch| self.encrypt(machine, batch, entropy)).collect();
                Handling::Propose(StateCommand::Write { machine, batches })
            }
            StateRequest::List => Handling::Answer(Reply::States(self.store.infos())),
            StateRequest::Remove(workload) => Handling::Propose(StateCommand::Remove(workload)),
        })
    }

    /// A fence that is stale now might be current again by the time that the batch is applied, if the successor ends. So
    /// such a batch is given a fence that never is.
    fn encrypt(
        &self,
        machine: NodeId,
        batch: StateBatch<Bytes>,
        entropy: &mut Entropy,
    ) -> StateBatch<Encrypted> {
        let StateBatch { fence, after, tag, writes } = batch;
        let Some(owner) = self.owners.of(machine, fence) else {
            return StateBatch { fence: Fence::new(0), after, tag, writes: Vec::new() };
        };
        let encrypt = |KeyWrite { key, changes, wake_ms }: KeyWrite<Bytes>| {
            let path = (owner.workload.clone(), owner.replica, key);
            let changes = changes.into_iter().map(|(name, value)| {
                let entry = entry_path(&path, name);
                let value = value.map(|value| self.key.encrypt(&entry.purpose(), &value, entropy));
                (entry.name, value)
            });
            KeyWrite { changes: changes.collect(), key: path.2, wake_ms }
        };
        StateBatch { fence, after, tag, writes: writes.into_iter().map(encrypt).collect() }
    }

    fn read_page(&self, machine: NodeId, reads: Vec<(Fence, Wanted)>) -> Result<Vec<Found>, Error> {
        let mut page = Vec::new();
        let mut effort = 0;
        for (fence, wanted) in reads {
            if effort >= limits::STATE_PAGE_BYTES {
                break;
            }
            effort += limits::STATE_ENTRY_COST;
            page.push(match self.owners.of(machine, fence) {
                Some(owner) => self.read(&owner, wanted, &mut effort)?,
                None => Found::Stale,
            });
        }
        Ok(page)
    }

    fn read(&self, owner: &Owner, wanted: Wanted, effort: &mut usize) -> Result<Found, Error> {
        let path = |key| (owner.workload.clone(), owner.replica, key);
        let open = |(entry, value): (&EntryPath, &Encrypted)| {
            let plain = self.key.decrypt(&entry.purpose(), value).ok_or_else(damaged)?;
            Ok((entry.name.clone(), Bytes::from(&plain[..])))
        };
        let entries: Result<Vec<_>, Error> = match wanted {
            Wanted::Tag => return Ok(Found::Tag(self.store.tag(owner))),
            Wanted::Wakes(from) => {
                let mut wakes = Vec::new();
                for (key, wake_ms) in self.store.wakes(path(from)) {
                    if *effort >= limits::STATE_PAGE_BYTES {
                        return Ok(Found::Wakes(wakes, Some(key.clone())));
                    }
                    *effort += 16 + key.len();
                    wakes.extend(wake_ms.map(|wake_ms| (key.clone(), wake_ms)));
                }
                return Ok(Found::Wakes(wakes, None));
            }
            Wanted::Key(key) => self.store.entries_of(&path(key)).map(open).collect(),
            Wanted::Value(name) => {
                let entry = entry_path(&path(Bytes::default()), EntryName::Value(name));
                self.store.entries().get_key_value(&entry).into_iter().map(open).collect()
            }
            Wanted::Names(prefix) => {
                let names = self
                    .store
                    .entries_of(&path(Bytes::default()))
                    .map(|(entry, _)| &entry.name)
                    .filter(|name| matches!(name, EntryName::Value(name) if name.starts_with(&prefix)))
                    .map(|name| (name.clone(), Bytes::default()))
                    .collect();
                Ok(names)
            }
        };
        let entries = entries?;
        *effort += entries.iter().map(|(name, value)| name.weight(&[], value.len())).sum::<usize>();
        Ok(Found::Entries(entries))
    }
}

fn validate(batches: &[StateBatch<Bytes>]) -> Result<(), Error> {
    let writes = || batches.iter().flat_map(|batch| &batch.writes);
    if writes().map(KeyWrite::weight).sum::<usize>() + batches.len() * limits::STATE_ENTRY_COST
        > REQUEST_BYTES
    {
        return Err(ErrorCode::Limit
            .with(format!("one call writes at most {} of state", units::size(REQUEST_BYTES as u64))));
    }
    writes().try_for_each(KeyWrite::validate)
}
