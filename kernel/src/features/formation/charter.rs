//! How the listed members agree to found one cluster.
//!
//! A charter names each of them with a random nonce, and its hash is the cluster's id. A member that is in no cluster
//! endorses one charter under each nonce, durably. It founds only the last that it endorsed, once it has heard every member
//! endorse that, or one of them say that it has founded it. To get past a charter that cannot be completed, it takes a new nonce.
//!
//! Suppose that P had founded X and Q had founded Y. Each endorsed both, so P endorsed Y, then took the nonce that X names; and
//! Q endorsed X, then took the nonce that Y names. Each would have named a nonce before it was drawn. Losing a disk is one
//! more way of taking a new nonce, so it changes nothing. A member that has founded endorses no more.

use minicbor::{Decode, Encode};

use crate::base::{Addr, ClusterId, Error, Name, NodeId};
use crate::format::TableId;
use crate::io::{Io, Ticket, read_rows};
use crate::model::{Member, Membership};
use crate::port::Records;

/// In the order of their addresses.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub(crate) struct Charter(#[n(0)] pub Vec<Signatory>);

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub(crate) struct Signatory {
    #[n(0)]
    pub addr: Addr,
    #[n(1)]
    pub id: NodeId,
    #[n(2)]
    pub opener: NodeId,
    #[n(3)]
    pub name: Name,
    #[n(4)]
    pub nonce: u64,
}

/// One member's part in that.
pub(super) struct Candidacy {
    row: CandidacyRow,
    written: Ticket,
}

#[derive(Encode, Decode)]
struct CandidacyRow {
    #[n(0)]
    nonce: u64,
    /// The last that it endorsed, under this nonce or an earlier one.
    #[n(1)]
    charter: Option<Charter>,
}

impl Charter {
    pub fn id(&self) -> ClusterId {
        let hash =
            blake3::derive_key("moorline/charter/1", &minicbor::to_vec(self).expect("our types encode"));
        ClusterId(*hash.first_chunk().expect("a hash is longer"))
    }

    pub(crate) fn membership(&self) -> Membership {
        let member = |one: &Signatory| (one.id, Member { addr: Some(one.addr.clone()), ..Member::default() });
        Membership { members: self.0.iter().map(member).collect(), ..Membership::default() }
    }

    /// The one that the node with these records last endorsed.
    pub(crate) fn stored(records: &Records) -> Result<Option<Self>, Error> {
        Ok(CandidacyRow::load(records)?.and_then(|row| row.charter))
    }
}

impl CandidacyRow {
    fn load(records: &Records) -> Result<Option<Self>, Error> {
        Ok(read_rows(records, TableId::Candidacy).next().transpose()?.map(|((), row)| row))
    }
}

impl Candidacy {
    pub fn load(io: &mut Io, records: &Records) -> Result<Self, Error> {
        let row = CandidacyRow::load(records)?
            .unwrap_or_else(|| CandidacyRow { nonce: io.entropy.u64(), charter: None });
        Ok(Self { row, written: Ticket::default() })
    }

    fn save(&mut self, io: &mut Io) {
        self.written = io.journal.write(TableId::Candidacy, &(), Some(&self.row));
    }

    /// Nobody is told of a change until this holds.
    pub fn is_durable(&self, io: &Io) -> bool {
        io.journal.is_durable(self.written)
    }

    pub fn nonce(&self) -> u64 {
        self.row.nonce
    }

    pub fn last_endorsed(&self) -> Option<&Charter> {
        self.row.charter.as_ref()
    }

    /// The charter that it endorses under its present nonce.
    pub fn endorsed(&self, me: NodeId) -> Option<&Charter> {
        self.last_endorsed()
            .filter(|charter| charter.0.iter().any(|one| (one.id, one.nonce) == (me, self.row.nonce)))
    }

    /// `charter` is what the members now say of themselves, and `endorsements` what the others stand by. Says whether it is to
    /// be founded.
    pub fn consider(&mut self, io: &mut Io, charter: Charter, endorsements: &[Option<ClusterId>]) -> bool {
        let id = charter.id();
        match self.endorsed(io.me) {
            Some(own) if *own == charter => return endorsements.iter().all(|theirs| *theirs == Some(id)),
            Some(_) => self.row.nonce = io.entropy.u64(),
            // One that stands by another is about to take a new nonce.
            None if endorsements.iter().flatten().any(|theirs| *theirs != id) => return false,
            None => self.row.charter = Some(charter),
        }
        self.save(io);
        false
    }
}
