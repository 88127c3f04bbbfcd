//! The leader is the only place where a secret is ever plain on its way: it encrypts a value before proposing
//! it, seals it to a host that is entitled to it, and re-encrypts it in a rotation. The one exception
//! is a login to a registry, which the controller that pulls an image opens for itself.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::state::{RotationCommand, SecretCommand, SecretStore, SecretWrite, Slot};
use crate::api::{NewSecret, Reply, SecretRequest};
use crate::base::{DataKey, Encrypted, Entropy, Error, ErrorCode, Identity, NodeId, Wrap, units};
use crate::cluster::Handling::{self, Answer, Propose};
use crate::cluster::{ClusterView, Fleet, Nodes, Vault, damaged};
use crate::io::Io;
use crate::limits;
use crate::model::{Assignment, SealedSecrets, SecretName, Secrets, Session, Template};
use crate::wire::ToHost;

/// What one more value, or one more instance, counts for in a batch beside its bytes.
const ITEM_COST: usize = 1 << 10;

/// The leader's use of the data key.
pub(crate) struct Keyholder {
    identity: Identity,
    /// Something under the data key would not open.
    cannot_rotate: bool,
    /// Opening a wrap takes as long as encrypting a hundred values of state.
    opened: RefCell<Option<(Wrap, Arc<DataKey>)>>,
}

impl Keyholder {
    pub fn new(identity: Identity) -> Self {
        Self { identity, cannot_rotate: false, opened: RefCell::default() }
    }

    pub fn data_key(&self, vault: &Vault) -> Result<Arc<DataKey>, Error> {
        let wrap = vault.wraps.get(&self.identity.id()).ok_or_else(damaged)?;
        let mut opened = self.opened.borrow_mut();
        let (_, key) = match opened.take().filter(|(known, _)| known == wrap) {
            Some(known) => opened.insert(known),
            None => opened.insert((wrap.clone(), Arc::new(vault.data_key(&self.identity)?))),
        };
        Ok(key.clone())
    }

    /// Whether a new generation of the key is about to begin.
    pub fn is_about_to_rotate(&self, vault: &Vault) -> bool {
        vault.due && !self.cannot_rotate
    }

    pub fn handle(
        &self,
        view: ClusterView,
        secrets: &SecretStore,
        fleet: &Fleet,
        request: SecretRequest,
        entropy: &mut Entropy,
    ) -> Result<Handling<SecretCommand>, Error> {
        let command = match request {
            SecretRequest::List => {
                let present = secrets.iter().filter(|(_, row)| row.value.is_some());
                return Ok(Answer(Reply::Secrets(
                    present.map(|(name, _)| secrets.info(name, false)).collect(),
                )));
            }
            SecretRequest::Show(name) => {
                return Ok(Answer(Reply::Secrets(vec![secrets.info(&name, true)])));
            }
            SecretRequest::DataKey | SecretRequest::Rotate if self.cannot_rotate => {
                return Err(damaged());
            }
            SecretRequest::DataKey => return Ok(Answer(Reply::Vault(view.vault.info()))),
            SecretRequest::Rotate => SecretCommand::Rotation(RotationCommand::Ask),
            SecretRequest::Remove { name, if_revision, force } => SecretCommand::Write(vec![SecretWrite {
                name,
                value: None,
                if_revision,
                workloads: None,
                hosts: None,
                roll: false,
                if_unused: Some(!force),
            }]),
            SecretRequest::Set(secrets) => {
                validate(&secrets)?;
                let key = self.data_key(view.vault)?;
                let writes =
                    secrets.into_iter().map(|secret| encrypted(view.nodes, fleet, &key, secret, entropy));
                SecretCommand::Write(writes.collect::<Result<_, _>>()?)
            }
        };
        Ok(Propose(command))
    }

    /// Sends a host the secrets of what it `holds`. A quorum has confirmed this leader since the host asked, so the
    /// ledger has every demotion and expiry before that.
    pub fn give(
        &self,
        io: &mut Io,
        (view, store): (ClusterView, &SecretStore),
        fleet: &Fleet,
        host: NodeId,
        session: Session,
        holds: impl Iterator<Item = Assignment>,
    ) {
        let Some(opener) = fleet
            .get(&host)
            .and_then(|contact| contact.live.as_ref())
            .filter(|live| live.session == session)
            .map(|live| live.opener)
        else {
            return;
        };
        let mut grants = Vec::new();
        let mut bytes = 0;
        for held in holds {
            if bytes >= limits::SECRET_BATCH_BYTES {
                break;
            }
            let fence = held.fence;
            let template = &held.template;
            let secrets = match store.withheld(view.nodes, &held.workload, template, host) {
                Some(why) => Err(why),
                None => self
                    .data_key(view.vault)
                    .ok()
                    .and_then(|key| decrypted(store, &key, template))
                    .ok_or_else(|| damaged().to_string()),
            };
            bytes +=
                ITEM_COST + secrets.iter().flat_map(Secrets::values).map(|value| value.len()).sum::<usize>();
            grants.push((
                fence,
                secrets.map(|secrets| SealedSecrets::new(opener, fence, &secrets, io.entropy.bytes())),
            ));
        }
        if !grants.is_empty() {
            io.tell_host(host, ToHost::Secrets { session, grants });
        }
    }

    /// The next step of a rotation, if one is due or under way. `unrotated` is what an earlier generation still covers.
    pub fn plan_rotation<'a>(
        &mut self,
        io: &mut Io,
        vault: &Vault,
        unrotated: impl Iterator<Item = (Slot, String, &'a Encrypted)>,
    ) -> Option<SecretCommand> {
        if self.cannot_rotate || (!vault.due && vault.oldest == vault.newest) {
            return None;
        }
        // An old generation is not to stay in memory.
        self.opened.take();
        let step = vault
            .data_key(&self.identity)
            .ok()
            .and_then(|key| rotation_step(vault, unrotated, key, &mut io.entropy));
        if step.is_none() {
            // Dropping the old generation now would make the loss permanent.
            tracing::error!(error = %damaged(), "the data key cannot be rotated");
            self.cannot_rotate = true;
        }
        step.map(SecretCommand::Rotation)
    }
}

fn encrypted(
    nodes: &Nodes,
    fleet: &Fleet,
    key: &DataKey,
    secret: NewSecret,
    entropy: &mut Entropy,
) -> Result<SecretWrite, Error> {
    let NewSecret { name, value, if_revision, workloads, hosts, roll } = secret;
    // A host chooses its own name, so a limit holds its key. A key can be named before it is ever seen.
    let find = |host: &String| host.parse().or_else(|_| fleet.find(nodes, host));
    let hosts = hosts.map(|hosts| hosts.iter().map(find).collect()).transpose()?;
    let value = Some(key.encrypt(&name.purpose(), &value, entropy));
    Ok(SecretWrite { name, value, if_revision, workloads, hosts, roll, if_unused: None })
}

fn rotation_step<'a>(
    vault: &Vault,
    unrotated: impl Iterator<Item = (Slot, String, &'a Encrypted)>,
    key: DataKey,
    entropy: &mut Entropy,
) -> Option<RotationCommand> {
    let wraps = |key: DataKey, entropy: &mut Entropy| {
        vault.wraps.iter().map(|(controller, old)| (*controller, key.wrap(old.to, entropy))).collect()
    };
    if vault.due {
        return Some(RotationCommand::Begin(wraps(key.with_next(entropy.bytes()), entropy)));
    }
    let mut moved = Vec::new();
    let mut bytes = 0;
    for (slot, purpose, value) in unrotated {
        moved.push((slot, key.encrypt(&purpose, &key.decrypt(&purpose, value)?, entropy)));
        bytes += ITEM_COST + value.weight();
        if bytes >= limits::SECRET_BATCH_BYTES {
            break;
        }
    }
    Some(match moved.is_empty() {
        true => RotationCommand::Finish(wraps(key.without_earlier(), entropy)),
        false => RotationCommand::Move(moved),
    })
}

fn decrypted(secrets: &SecretStore, key: &DataKey, template: &Template) -> Option<Secrets> {
    let value = |name: &SecretName| key.decrypt(&name.purpose(), secrets.get(name)?.value.as_ref()?);
    template
        .secrets
        .iter()
        .map(|(variable, secret)| Some((variable.clone(), value(&secret.name)?.into())))
        .collect()
}

fn validate(secrets: &[NewSecret]) -> Result<(), Error> {
    if !(1..=limits::SECRETS_AT_ONCE).contains(&secrets.len()) {
        return Err(ErrorCode::Limit.with(format!("one call sets 1 to {} secrets", limits::SECRETS_AT_ONCE)));
    }
    let mut names = BTreeSet::new();
    for NewSecret { name, value, workloads, hosts, .. } in secrets {
        let named = workloads.as_ref().map_or(0, BTreeSet::len).max(hosts.as_ref().map_or(0, Vec::len));
        let (code, why) = match value.len() {
            0 => (ErrorCode::Invalid, "is empty".to_owned()),
            _ if !names.insert(name) => (ErrorCode::Invalid, "is given twice".to_owned()),
            length if length > limits::SECRET_BYTES => {
                (ErrorCode::Limit, format!("is larger than {}", units::size(limits::SECRET_BYTES as u64)))
            }
            _ if named > limits::ITEMS => {
                (ErrorCode::Limit, format!("names more than {} workloads or hosts", limits::ITEMS))
            }
            _ => continue,
        };
        return Err(code.with(format!("the secret `{name}` {why}; nothing was changed")));
    }
    Ok(())
}
