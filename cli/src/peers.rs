//! `peers`.

use moorline::{Error, ErrorCode, NodeId, Peer, Plane, Result, SyncReport, Tier, read_peers};

use crate::args::PeersVerb;
use crate::output::{Output, note, or_dash, table};

pub async fn run(verb: PeersVerb, plane: impl AsyncFn() -> Result<Plane>, out: Output) -> Result<()> {
    let report = match verb {
        PeersVerb::Check { file } => {
            let peers = read_peers(file)?;
            let row = |peer: &Peer| [or_dash(peer.addr()), peer.tier().to_string(), or_dash(peer.key())];
            out.show(&peers, || table(["ADDRESS", "TIER", "KEY"], peers.iter().map(row)));
            return Ok(());
        }
        PeersVerb::Ls => return list(&plane().await?, out).await,
        PeersVerb::Apply { file, dry_run } => {
            let peers = read_peers(file)?;
            plane().await?.apply_peers(peers).dry_run(dry_run).await?
        }
        PeersVerb::Add { words, tier, key } => {
            let peer = entry(&words, tier, key)?;
            plane().await?.add_peer(peer).await?
        }
        PeersVerb::Remove { which } => remove(&plane().await?, &which).await?,
        PeersVerb::Forget { addr } => plane().await?.forget_peer(&addr).await?,
    };
    report.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
    out.show(&report, || describe(&report));
    Ok(())
}

fn entry(words: &[String], mut tier: Option<Tier>, mut key: Option<NodeId>) -> Result<Peer> {
    let mut addr = None;
    for (position, word) in words.iter().enumerate() {
        let repeated = match (word.parse::<NodeId>(), word.parse::<Tier>()) {
            (Ok(id), _) => key.replace(id).is_some(),
            (_, Ok(named)) => tier.replace(named).is_some(),
            (Err(error), _) if word.starts_with("12D3Koo") || (position > 0 && word.len() > 20) => {
                return Err(error);
            }
            (_, Err(error)) if position > 0 => return Err(error),
            _ => addr.replace(word).is_some(),
        };
        if repeated {
            return Err(Error::new(ErrorCode::Invalid, "an entry has one tier and one key"));
        }
    }
    let tier = tier.unwrap_or(Tier::Paired);
    match (addr, key) {
        (Some(addr), key) => Ok(key.into_iter().fold(Peer::new(addr, tier), Peer::with_key)),
        (None, Some(key)) => Ok(Peer::by_key(key, tier)),
        (None, None) => Err(Error::new(ErrorCode::Invalid, "an entry needs an address, a key or both")),
    }
}

/// Takes the entry with that address or key or, failing that, those that resolve to that node.
async fn remove(plane: &Plane, which: &str) -> Result<SyncReport> {
    let missing = match plane.remove_peer(which).await {
        Err(error) if error.code() == ErrorCode::NotFound => error,
        result => return result,
    };
    let node = plane.node(which).await.map_err(|_| missing.clone())?.id;
    let mut total = None;
    for peer in plane.peers().await?.into_iter().filter(|peer| peer.node == Some(node)) {
        let report = plane.remove_peer(&peer.addr.unwrap_or_else(|| node.to_string())).await?;
        total.get_or_insert_with(SyncReport::default).changes.extend(report.changes);
    }
    total.ok_or(missing)
}

async fn list(plane: &Plane, out: Output) -> Result<()> {
    let peers = plane.peers().await?;
    let row = |peer: &moorline::PeerInfo| {
        let trust = if peer.key.is_some() { "key" } else { "first use" };
        [
            or_dash(peer.addr.as_ref()),
            peer.tier.to_string(),
            trust.into(),
            or_dash(peer.node),
            or_dash(peer.problem.as_ref()),
        ]
    };
    out.show(&peers, || table(["ADDRESS", "TIER", "TRUSTED BY", "NODE", "PROBLEM"], peers.iter().map(row)));
    Ok(())
}

pub fn describe(report: &SyncReport) -> String {
    let changes = report.changes.iter().map(|c| format!("{}: {} -> {} ({})", c.name, c.from, c.to, c.node));
    let unchanged = report.changes.is_empty().then(|| "no tier changed".to_owned());
    let failed = report.failed.iter().map(|failure| format!("{}: {}", failure.code, failure.message));
    changes.chain(unchanged).chain(failed).collect::<Vec<_>>().join("\n")
}
