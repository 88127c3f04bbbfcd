//! Gathers the evidence on which a cutover takes its next step. None of it is stored, so a new leader asks afresh.

use std::collections::BTreeMap;
use std::time::Duration;

use super::plan::{CutoverCommand, CutoverRow, Destination};
use super::state::Cutovers;
use crate::api::{CutoverInfo, CutoverItem, CutoverRequest, CutoverState, Heading, Reply};
use crate::base::{ClusterId, Error, ErrorCode, Instant, Name, NodeId, Signed};
use crate::cluster::Handling::{self, Answer, Propose};
use crate::cluster::{Fleet, Nodes};
use crate::features::volumes::{VolumeView, normal_path, volume_info};
use crate::format::{canonical, release_1};
use crate::io::Io;
use crate::limits;
use crate::model::{Evidence, Fence, Subject};
use crate::wire::ToHost;

/// How often a plan is looked at, and how often a move that was called off is tried again.
const LOOK_EVERY: Duration = Duration::from_millis(200);

const MOVE_EVERY: Duration = Duration::from_secs(10);

/// One for each plan that is under way.
#[derive(Default)]
pub(crate) struct Inquiries(BTreeMap<Name, Inquiry>);

/// What a plan needs done next.
pub(crate) enum CutoverStep {
    MoveVolume(Name, NodeId),
    MoveInstances(Vec<(Fence, NodeId)>),
    Advance(Name, CutoverCommand),
}

/// One challenge to all the hosts concerned.
struct Inquiry {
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

impl Inquiries {
    pub fn handle(
        &self,
        view: VolumeView,
        cutovers: &Cutovers,
        fleet: &Fleet,
        request: CutoverRequest,
    ) -> Result<Handling<(Name, CutoverCommand)>, Error> {
        let (name, command) = match request {
            CutoverRequest::List { only } => {
                only.iter().try_for_each(|name| cutovers.find(name).map(drop))?;
                let shown =
                    cutovers.iter().filter(|(name, _)| only.as_ref().is_none_or(|only| only == *name));
                return Ok(Answer(Reply::Cutovers(
                    shown.map(|(name, row)| self.info(view, fleet, name, row)).collect(),
                )));
            }
            CutoverRequest::Edit { edits, .. } if !(1..=limits::CUTOVER_BATCH).contains(&edits.len()) => {
                return Err(
                    ErrorCode::Limit.with(format!("a batch has 1 to {} edits", limits::CUTOVER_BATCH))
                );
            }
            CutoverRequest::Edit { name, mutation, revision, edits } => {
                let digest = blake3::hash(&canonical::bytes(release_1::CUTOVER_EDITS, &edits)).into();
                let is_repeat = cutovers.get(&name).is_some_and(|row| row.has_had(&mutation));
                let edit = |(subject, heading): (Subject, Option<Heading>)| {
                    let destination = heading
                        .map(|heading| destination(view.nodes, fleet, &subject, heading))
                        .transpose()?;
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
        Ok(Propose((name, command)))
    }

    pub fn on_evidence(&mut self, io: &mut Io, cluster: ClusterId, from: NodeId, signed: Signed<Evidence>) {
        let said = signed.open(from, cluster).filter(|said| {
            said.ready.len() <= limits::INSTANCES_PER_HOST as usize
                && said.writable.len() <= limits::VOLUMES_PER_HOST
        });
        let asked = |said: &Evidence| self.0.values().position(|inquiry| inquiry.challenge == said.challenge);
        let Some((at, said)) = said.and_then(|said| Some((asked(&said)?, said))) else {
            return io.refuse(from, "evidence that was not asked for");
        };
        let inquiry = self.0.values_mut().nth(at).expect("it was just found");
        inquiry.answers.insert(from, (signed, said));
    }

    pub fn plan(&mut self, io: &mut Io, view: VolumeView, cutovers: &Cutovers) -> Vec<CutoverStep> {
        let is_open = |row: &CutoverRow| row.started && row.state != CutoverState::Done;
        self.0.retain(|name, inquiry| {
            cutovers.get(name).is_some_and(|row| is_open(row) && row.state == inquiry.state)
        });
        let mut commands = Vec::new();
        for (name, row) in cutovers.iter().filter(|(_, row)| is_open(row)) {
            let now = io.now;
            let inquiry = self.0.entry(name.clone()).or_insert_with(|| Inquiry {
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
                let moves = row.moves(view);
                let before = commands.len();
                commands.extend(row.stragglers(view).map(|(name, to)| CutoverStep::MoveVolume(name, to)));
                commands.extend((!moves.is_empty()).then_some(CutoverStep::MoveInstances(moves)));
                inquiry.move_at = if commands.len() == before { now } else { now + MOVE_EVERY };
            }
            if now >= inquiry.began + limits::EVIDENCE_LIFE {
                inquiry.challenge = io.entropy.u64();
                inquiry.began = now;
                inquiry.answers.clear();
            }
            if row.blockers(view, Some(&inquiry.evidence())).is_empty() {
                let evidence =
                    inquiry.answers.iter().map(|(node, (signed, _))| (*node, signed.clone())).collect();
                let advance =
                    CutoverCommand::Advance { from: row.state, challenge: inquiry.challenge, evidence };
                commands.push(CutoverStep::Advance(name.clone(), advance));
            } else if row.blockers(view, None).is_empty() {
                for host in row.hosts(view) {
                    io.tell_host(host, ToHost::Challenge(inquiry.challenge));
                }
            }
        }
        commands
    }

    fn info(&self, view: VolumeView, fleet: &Fleet, name: &Name, row: &CutoverRow) -> CutoverInfo {
        let item = |(subject, Destination { to, from }): (&Subject, &Destination)| {
            let name = subject.name().to_string();
            let is_volume = matches!(subject, Subject::Volume(_));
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
        if let Some(inquiry) = self.0.get(name).filter(|inquiry| inquiry.state == row.state) {
            let volumes = row
                .items
                .keys()
                .filter(|subject| matches!(subject, Subject::Volume(_)))
                .filter_map(|subject| view.volumes.get_key_value(subject.name()));
            let infos = volumes.map(|(name, volume)| volume_info(view, fleet, name, volume));
            blockers.extend(infos.filter_map(|info| info.problem.or(info.refusal)));
            blockers.extend(row.blockers(view, None));
            if blockers.is_empty() {
                blockers = row.blockers(view, Some(&inquiry.evidence()));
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

fn destination(
    nodes: &Nodes,
    fleet: &Fleet,
    subject: &Subject,
    Heading { to, from }: Heading,
) -> Result<Destination, Error> {
    let from = match from.filter(|_| matches!(subject, Subject::Volume(_))) {
        Some((node, path)) => Some((fleet.find(nodes, &node)?, normal_path(&path)?)),
        None => None,
    };
    Ok(Destination { to: fleet.find(nodes, &to)?, from })
}
