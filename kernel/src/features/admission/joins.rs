//! A host shows a token.

use std::time::Duration;

use crate::base::{ClusterId, Error, ErrorCode, NodeId, Signed};
use crate::cluster::Fleet;
use crate::io::Io;
use crate::model::{Applicant, Entitlement, Pass, Session};

/// Between two tries of one key. Each costs two signature checks.
const PAUSE: Duration = Duration::from_millis(500);

/// What a host has proved that it holds, or why its proof is none.
pub(crate) type Proof = Result<Entitlement, Error>;

/// Nothing, if the host is outside its session or asks too often.
pub(crate) fn check_proof(
    io: &Io,
    cluster: ClusterId,
    fleet: &mut Fleet,
    from: NodeId,
    session: Session,
    pass: &Pass,
    proof: &Signed<Applicant>,
) -> Option<Proof> {
    let live = fleet.live(from).filter(|live| live.session == session && live.next_join <= io.now)?;
    live.next_join = io.now + PAUSE;
    let proven = pass.terms().filter(|terms| proof.open(terms.holder, cluster) == Some(Applicant(from)));
    let forged = || ErrorCode::TokenRefused.with("the token's signatures are wrong");
    Some(proven.map(|terms| pass.entitlement(terms)).ok_or_else(forged))
}
