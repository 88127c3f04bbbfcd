//! What the ledger holds of operators.
//!
//! A token is a key, which works as it is. Logging in moves its grant to a key that has never left the operator's
//! machine, and spends the token. A key whose access has ended keeps its row, so that its holder is told why.

use std::collections::BTreeSet;

use minicbor::{Decode, Encode};

use crate::api::{OperatorInfo, OperatorState, Reply};
use crate::base::{Error, ErrorCode, Name, NodeId};
use crate::cluster::{Change, Detail, Step};
use crate::format::TableId;
use crate::io::{Rows, Table};
use crate::limits;
use crate::model::OperatorRole;

#[derive(Debug)]
pub struct Operators(Table<NodeId, OperatorRow>);

/// What an operator is given.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Grant {
    #[n(0)]
    pub name: Name,
    #[n(1)]
    pub role: OperatorRole,
    #[n(2)]
    pub prefix: Option<Name>,
    /// When the token stops working.
    #[n(3)]
    pub token_expires_ms: u64,
    /// When the key that has logged in does.
    #[n(4)]
    pub expires_ms: Option<u64>,
}

#[derive(Clone, Debug, Encode, Decode)]
struct OperatorRow {
    #[n(0)]
    grant: Grant,
    #[n(1)]
    stage: Stage,
    #[n(2)]
    invited_by: String,
    #[n(3)]
    invited_ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
enum Stage {
    #[n(0)]
    Token,
    #[n(1)]
    LoggedIn,
    #[n(2)]
    Spent,
    #[n(3)]
    Revoked,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
#[cbor(flat)]
pub enum OperatorCommand {
    #[n(0)]
    Invite(#[n(0)] NodeId, #[n(1)] Grant),
    #[n(1)]
    Login {
        #[n(0)]
        token: NodeId,
        #[n(1)]
        key: NodeId,
    },
    #[n(2)]
    Revoke(#[n(0)] Name),
}

impl OperatorRow {
    fn expires_ms(&self) -> Option<u64> {
        if self.stage == Stage::Token { Some(self.grant.token_expires_ms) } else { self.grant.expires_ms }
    }

    /// A spent token has none.
    fn state(&self, now_ms: u64) -> Option<OperatorState> {
        Some(match self.stage {
            Stage::Spent => return None,
            Stage::Revoked => OperatorState::Revoked,
            _ if self.expires_ms().is_some_and(|end| end <= now_ms) => OperatorState::Expired,
            Stage::Token => OperatorState::Invited,
            Stage::LoggedIn => OperatorState::Active,
        })
    }

    fn has_access(&self, now_ms: u64) -> bool {
        matches!(self.state(now_ms), Some(OperatorState::Invited | OperatorState::Active))
    }
}

impl Operators {
    pub(crate) fn new() -> Self {
        Self(Table::new(TableId::Operators))
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn Rows; 1] {
        [&mut self.0]
    }

    pub(crate) fn keys(&self) -> BTreeSet<NodeId> {
        self.0.keys().copied().collect()
    }

    /// What the key may do now.
    pub(crate) fn grant(&self, key: NodeId, now_ms: u64) -> Result<&Grant, Error> {
        let row = self.0.get(&key).ok_or_else(|| ErrorCode::Forbidden.with("this key is no operator's"))?;
        let name = &row.grant.name;
        Err(ErrorCode::Forbidden.with(match row.state(now_ms) {
            Some(OperatorState::Invited | OperatorState::Active) => return Ok(&row.grant),
            Some(OperatorState::Expired) => {
                format!("the access of `{name}` has expired; ask for a new token")
            }
            Some(OperatorState::Revoked) => format!("the access of `{name}` was revoked"),
            None => format!("the token of `{name}` has been used to log in; ask for a new one"),
        }))
    }

    pub(super) fn info(&self, key: NodeId, now_ms: u64) -> Option<OperatorInfo> {
        let row = self.0.get(&key)?;
        Some(OperatorInfo {
            name: row.grant.name.to_string(),
            key,
            role: row.grant.role,
            prefix: row.grant.prefix.as_ref().map(Name::to_string),
            state: row.state(now_ms)?,
            expires_ms: row.expires_ms(),
            invited_by: row.invited_by.clone(),
        })
    }

    pub(crate) fn run(&mut self, step: &mut Step, command: OperatorCommand) -> Result<Reply, Error> {
        let (action, key) = match command {
            OperatorCommand::Invite(key, grant) => ("invite-operator", self.invite(step, key, grant)?),
            OperatorCommand::Login { token, key } => ("login", self.log_in(step, token, key)?),
            OperatorCommand::Revoke(name) => ("revoke-operator", self.revoke(&name)?),
        };
        let Grant { name, role, prefix, .. } = &self.0[&key].grant;
        step.record(action, name, Detail::Operator { role: *role, prefix: prefix.clone(), key });
        step.changes.push(Change::Operators);
        Ok(Reply::Operators(Vec::from_iter(self.info(key, step.time_ms))))
    }

    /// The one key that has the name.
    fn named(&self, name: &Name) -> Option<NodeId> {
        self.0
            .iter()
            .find(|(_, row)| row.grant.name == *name && row.stage != Stage::Spent)
            .map(|(key, _)| *key)
    }

    fn invite(&mut self, step: &Step, key: NodeId, grant: Grant) -> Result<NodeId, Error> {
        let namesake = self.named(&grant.name);
        if namesake.is_some_and(|other| self.0[&other].has_access(step.time_ms)) {
            let message =
                format!("there is an operator `{}`; revoke that one, or choose another name", grant.name);
            return Err(ErrorCode::Conflict.with(message));
        }
        self.make_room(step, key)?;
        if let Some(other) = namesake {
            self.0.remove(&other);
        }
        let row = OperatorRow {
            grant,
            stage: Stage::Token,
            invited_by: step.actor.clone(),
            invited_ms: step.time_ms,
        };
        self.0.insert(key, row);
        Ok(key)
    }

    fn log_in(&mut self, step: &Step, token: NodeId, key: NodeId) -> Result<NodeId, Error> {
        self.grant(token, step.time_ms)?;
        let row = self.0[&token].clone();
        if row.stage != Stage::Token {
            return Err(ErrorCode::Forbidden.with(format!("`{}` has logged in already", row.grant.name)));
        }
        self.make_room(step, key)?;
        self.0.insert(token, OperatorRow { stage: Stage::Spent, ..row.clone() });
        self.0.insert(key, OperatorRow { stage: Stage::LoggedIn, ..row });
        Ok(key)
    }

    fn revoke(&mut self, name: &Name) -> Result<NodeId, Error> {
        let missing = || {
            ErrorCode::NotFound
                .with(format!("there is no operator `{name}`; `moorline operators ls` shows them"))
        };
        let key = self.named(name).ok_or_else(missing)?;
        self.0.get_mut(&key).expect("it was just found").stage = Stage::Revoked;
        Ok(key)
    }

    fn make_room(&mut self, step: &Step, key: NodeId) -> Result<(), Error> {
        if self.0.contains_key(&key) {
            return Err(ErrorCode::Conflict.with("that key is an operator's already"));
        } else if self.0.len() < limits::OPERATORS {
            return Ok(());
        }
        let ended = self.0.iter().filter(|(_, row)| !row.has_access(step.time_ms));
        let full = || ErrorCode::Limit.with(format!("a cluster has at most {} operators", limits::OPERATORS));
        let oldest = *ended.min_by_key(|(_, row)| row.invited_ms).ok_or_else(full)?.0;
        self.0.remove(&oldest);
        Ok(())
    }
}
