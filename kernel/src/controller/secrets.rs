//! The leader is the only place where a secret is ever plain on its way: it encrypts a value before proposing
//! it, seals it to a host that is entitled to it, and re-encrypts it in a rotation.

use std::collections::BTreeSet;

use super::leader::Leader;
use super::requests::Handling::{self, Answer, Propose};
use crate::api::{NewSecret, Reply, SecretRequest};
use crate::base::{DataKey, Entropy, Error, ErrorCode, NodeId, units};
use crate::io::Io;
use crate::ledger::{self, Command, Ledger, RotationCommand, SecretCommand, SecretWrite};
use crate::limits;
use crate::model::{Fence, SealedSecrets, SecretName, Secrets, Template};
use crate::wire::{Session, ToHost};

/// What one more value, or one more instance, counts for in a batch beside its bytes.
const ITEM_COST: usize = 1 << 10;

impl Leader {
    pub fn secret_call(
        &self,
        ledger: &Ledger,
        request: SecretRequest,
        entropy: &mut Entropy,
    ) -> Result<Handling, Error> {
        let command = match request {
            SecretRequest::List => {
                let present = ledger.secrets.iter().filter(|(_, row)| row.value.is_some());
                return Ok(Answer(Reply::Secrets(
                    present.map(|(name, _)| ledger.secret_info(name, false)).collect(),
                )));
            }
            SecretRequest::Show(name) => {
                return Ok(Answer(Reply::Secrets(vec![ledger.secret_info(&name, true)])));
            }
            SecretRequest::DataKey | SecretRequest::Rotate if self.cannot_rotate => {
                return Err(ledger::damaged());
            }
            SecretRequest::DataKey => return Ok(Answer(Reply::Vault(ledger.cluster.vault.info()))),
            SecretRequest::Rotate => SecretCommand::Rotation(RotationCommand::Ask),
            SecretRequest::Remove { name, if_revision } => {
                let (workloads, hosts) = (None, None);
                SecretCommand::Write(vec![SecretWrite {
                    name,
                    value: None,
                    if_revision,
                    workloads,
                    hosts,
                    roll: false,
                }])
            }
            SecretRequest::Set(secrets) => {
                validate(&secrets)?;
                let key = ledger.data_key(&self.identity)?;
                let writes = secrets.into_iter().map(|secret| self.encrypted(ledger, &key, secret, entropy));
                SecretCommand::Write(writes.collect::<Result<_, _>>()?)
            }
        };
        Ok(Propose(Command::Secret(command)))
    }

    fn encrypted(
        &self,
        ledger: &Ledger,
        key: &DataKey,
        secret: NewSecret,
        entropy: &mut Entropy,
    ) -> Result<SecretWrite, Error> {
        let NewSecret { name, value, if_revision, workloads, hosts, roll } = secret;
        // A host chooses its own name, so a limit holds its key. A key can be named before it is ever seen.
        let find = |host: &String| host.parse().or_else(|_| self.find_node(ledger, host));
        let hosts = hosts.map(|hosts| hosts.iter().map(find).collect()).transpose()?;
        let value = Some(key.encrypt(&name.purpose(), &value, entropy));
        Ok(SecretWrite { name, value, if_revision, workloads, hosts, roll })
    }

    pub fn on_need_secrets(&mut self, io: &mut Io, host: NodeId, session: Session, mut fences: Vec<Fence>) {
        if self.fleet.live(host).is_none_or(|live| live.session != session) {
            return io.refuse(host, "a request for secrets outside its session");
        }
        fences.truncate(limits::INSTANCES_PER_HOST as usize);
        self.quorum.request_secrets(host, session, fences);
    }

    /// A quorum has confirmed this leader since the host asked, so the ledger has every demotion and expiry before that.
    pub fn give_secrets(
        &mut self,
        io: &mut Io,
        ledger: &Ledger,
        host: NodeId,
        session: Session,
        fences: Vec<Fence>,
    ) {
        let Some(opener) =
            self.fleet.live(host).filter(|live| live.session == session).map(|live| live.opener)
        else {
            return;
        };
        let (mut grants, mut bytes, mut key) = (Vec::new(), 0, None);
        for fence in fences {
            let Some(held) = ledger.held_by(host, fence).filter(|_| bytes < limits::SECRET_BATCH_BYTES)
            else {
                continue;
            };
            let template = &held.template;
            let secrets = match ledger.secret_withheld(&held.workload, template, host) {
                Some(why) => Err(why),
                None => {
                    let key = key.get_or_insert_with(|| ledger.data_key(&self.identity).ok());
                    key.as_ref()
                        .and_then(|key| decrypted(ledger, key, template))
                        .ok_or_else(|| ledger::damaged().to_string())
                }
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

    /// The next step of a rotation, if one is due or under way.
    pub fn plan_rotation(&mut self, io: &mut Io, ledger: &Ledger) -> Option<Command> {
        let vault = &ledger.cluster.vault;
        if self.cannot_rotate || (!vault.due && vault.oldest == vault.newest) {
            return None;
        }
        let step =
            ledger.data_key(&self.identity).ok().and_then(|key| rotation_step(ledger, key, &mut io.entropy));
        if step.is_none() {
            // Dropping the old generation now would make the loss permanent.
            tracing::error!(error = %ledger::damaged(), "the data key cannot be rotated");
            self.cannot_rotate = true;
        }
        step.map(|step| Command::Secret(SecretCommand::Rotation(step)))
    }
}

fn rotation_step(ledger: &Ledger, key: DataKey, entropy: &mut Entropy) -> Option<RotationCommand> {
    let vault = &ledger.cluster.vault;
    let wraps = |key: DataKey, entropy: &mut Entropy| {
        vault.wraps.iter().map(|(controller, old)| (*controller, key.wrap(old.to, entropy))).collect()
    };
    if vault.due {
        return Some(RotationCommand::Begin(wraps(key.with_next(entropy.bytes()), entropy)));
    }
    let (mut moved, mut bytes) = (Vec::new(), 0);
    for (slot, purpose, value) in ledger.unrotated() {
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

fn decrypted(ledger: &Ledger, key: &DataKey, template: &Template) -> Option<Secrets> {
    let value = |name: &SecretName| key.decrypt(&name.purpose(), ledger.secrets.get(name)?.value.as_ref()?);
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
