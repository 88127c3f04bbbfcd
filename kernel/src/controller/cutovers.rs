//! Gathers the evidence on which a cutover takes its next step. None of it is stored, so a new leader asks afresh.

use std::collections::BTreeMap;
use std::time::Duration;

use super::leader::Leader;
use super::requests::Handling::{self, Answer, Propose};
use super::volumes::normal_path;
use crate::api::{CutoverInfo, CutoverItem, CutoverRequest, CutoverState, Heading, Reply};
use crate::base::{Error, ErrorCode, Instant, Name, NodeId, Signed};
use crate::io::Io;
use crate::ledger::{
    Command, CutoverCommand, CutoverRow, Destination, InstanceCommand, Ledger, Subject, VolumeCommand,
};
use crate::limits;
use crate::model::Evidence;
use crate::wire::ToHost;

/// How often a plan is looked at, and how often a move that was called off is tried again.
const LOOK_EVERY: Duration = Duration::from_millis(200);
const MOVE_EVERY: Duration = Duration::from_secs(10);

/// One challenge to all the hosts concerned.
pub(super) struct Inquiry {
    state: CutoverState,
    challenge: u64,
    began: Instant,
    answers: BTreeMap<NodeId, (Signed<Evidence>, Evidence)>,
    look_at: Instant,
    move_at: Instant,
}

impl Inquiry {
    fn evidence(&self) -> BTreeMap<NodeId, Evidence> {
        self.answers.iter().map(|(node, (_, said))| (*node, said.clone())).collect()
    }
}

impl Leader {
    pub fn cutover_call(&self, ledger: &Ledger, request: CutoverRequest) -> Result<Handling, Error> {
        let (name, command) = match request {
            CutoverRequest::List { only } => {
                only.iter().try_for_each(|name| ledger.cutover(name).map(drop))?;
                let shown =
                    ledger.cutovers.iter().filter(|(name, _)| only.as_ref().is_none_or(|only| only == *name));
                return Ok(Answer(Reply::Cutovers(
                    shown.map(|(name, row)| self.cutover_info(ledger, name, row)).collect(),
                )));
            }
            CutoverRequest::Edit { edits, .. } if !(1..=limits::CUTOVER_BATCH).contains(&edits.len()) => {
                return Err(
                    ErrorCode::Limit.with(format!("a batch has 1 to {} edits", limits::CUTOVER_BATCH))
                );
            }
            CutoverRequest::Edit { name, mutation, revision, edits } => {
                let digest = blake3::hash(&postcard::to_stdvec(&edits).expect("our types encode")).into();
                let is_repeat = ledger.cutovers.get(&name).is_some_and(|row| row.has_had(&mutation));
                let edit = |(subject, heading): (Subject, Option<Heading>)| {
                    let destination =
                        heading.map(|heading| self.destination(ledger, &subject, heading)).transpose()?;
                    Ok((subject, destination))
                };
                (
                    name,
                    CutoverCommand::Edit {
                        mutation,
                        revision,
                        digest,
                        edits: edits
                            .into_iter()
                            .filter(|_| !is_repeat)
                            .map(edit)
                            .collect::<Result<_, Error>>()?,
                    },
                )
            }
            CutoverRequest::Start { name, revision } => (name, CutoverCommand::Start { revision }),
            CutoverRequest::Delete(name) => (name, CutoverCommand::Delete),
        };
        Ok(Propose(Command::Cutover(name, command)))
    }

    fn destination(
        &self,
        ledger: &Ledger,
        subject: &Subject,
        Heading { to, from }: Heading,
    ) -> Result<Destination, Error> {
        let from = match from.filter(|_| matches!(subject, Subject::Volume(_))) {
            Some((node, path)) => Some((self.find_node(ledger, &node)?, normal_path(&path)?)),
            None => None,
        };
        Ok(Destination { to: self.find_node(ledger, &to)?, from })
    }

    pub fn on_evidence(&mut self, io: &mut Io, ledger: &Ledger, from: NodeId, signed: Signed<Evidence>) {
        let said = signed.open(from, ledger.cluster.id).filter(|said| {
            said.ready.len() <= limits::INSTANCES_PER_HOST as usize
                && said.writable.len() <= limits::VOLUMES_PER_HOST
        });
        let asked =
            |said: &Evidence| self.inquiries.values().position(|inquiry| inquiry.challenge == said.challenge);
        let Some((at, said)) = said.and_then(|said| Some((asked(&said)?, said))) else {
            return io.refuse(from, "evidence that was not asked for");
        };
        let inquiry = self.inquiries.values_mut().nth(at).expect("it was just found");
        inquiry.answers.insert(from, (signed, said));
    }

    pub fn plan_cutovers(&mut self, io: &mut Io, ledger: &Ledger) -> Vec<Command> {
        let is_open = |row: &CutoverRow| row.started && row.state != CutoverState::Done;
        self.inquiries.retain(|name, inquiry| {
            ledger.cutovers.get(name).is_some_and(|row| is_open(row) && row.state == inquiry.state)
        });
        let mut commands = Vec::new();
        for (name, row) in ledger.cutovers.iter().filter(|(_, row)| is_open(row)) {
            let now = io.now;
            let inquiry = self.inquiries.entry(name.clone()).or_insert_with(|| Inquiry {
                state: row.state,
                challenge: io.entropy.u64(),
                began: now,
                answers: BTreeMap::new(),
                look_at: now,
                move_at: now,
            });
            if now < inquiry.look_at {
                continue;
            }
            inquiry.look_at = now + LOOK_EVERY;
            if row.state == CutoverState::Draining && inquiry.move_at <= now {
                let moves = ledger.cutover_moves(row);
                let before = commands.len();
                commands.extend(
                    ledger
                        .cutover_stragglers(row)
                        .map(|(name, to)| Command::Volume(VolumeCommand::Move { names: vec![name], to })),
                );
                commands
                    .extend((!moves.is_empty()).then_some(Command::Instance(InstanceCommand::Move(moves))));
                inquiry.move_at = if commands.len() == before { now } else { now + MOVE_EVERY };
            }
            if now >= inquiry.began + limits::EVIDENCE_LIFE {
                (inquiry.challenge, inquiry.began, inquiry.answers) =
                    (io.entropy.u64(), now, BTreeMap::new());
            }
            if ledger.cutover_blockers(row, Some(&inquiry.evidence())).is_empty() {
                let evidence =
                    inquiry.answers.iter().map(|(node, (signed, _))| (*node, signed.clone())).collect();
                let advance =
                    CutoverCommand::Advance { from: row.state, challenge: inquiry.challenge, evidence };
                commands.push(Command::Cutover(name.clone(), advance));
            } else if ledger.cutover_blockers(row, None).is_empty() {
                ledger
                    .cutover_hosts(row)
                    .into_iter()
                    .for_each(|host| io.tell_host(host, ToHost::Challenge(inquiry.challenge)));
            }
        }
        commands
    }

    fn cutover_info(&self, ledger: &Ledger, name: &Name, row: &CutoverRow) -> CutoverInfo {
        let item = |(subject, Destination { to, from }): (&Subject, &Destination)| {
            let (name, is_volume) = (subject.name().to_string(), matches!(subject, Subject::Volume(_)));
            let (from, path) = from.clone().unzip();
            CutoverItem {
                volume: is_volume.then(|| name.clone()),
                workload: (!is_volume).then_some(name),
                to: *to,
                from,
                path,
            }
        };
        let mut blockers = Vec::new();
        if let Some(inquiry) = self.inquiries.get(name).filter(|inquiry| inquiry.state == row.state) {
            let volumes = row
                .items
                .keys()
                .filter(|subject| matches!(subject, Subject::Volume(_)))
                .filter_map(|subject| ledger.volumes.get_key_value(subject.name()));
            blockers
                .extend(volumes.filter_map(|(name, volume)| self.volume_info(ledger, name, volume).problem));
            blockers.extend(ledger.cutover_blockers(row, None));
            if blockers.is_empty() {
                blockers = ledger.cutover_blockers(row, Some(&inquiry.evidence()));
            }
            blockers.truncate(20);
        }
        let CutoverRow { state, revision, started, .. } = *row;
        CutoverInfo {
            name: name.to_string(),
            state,
            revision,
            started,
            items: row.items.iter().map(item).collect(),
            blockers,
        }
    }
}
