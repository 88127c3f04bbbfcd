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
        PeersVerb::Apply { file, prune_invited, dry_run } => {
            let peers = read_peers(file)?;
            plane().await?.apply_peers(peers).prune_invited(prune_invited).dry_run(dry_run).await?
        }
        PeersVerb::Add { words, tier, key } => {
            let peer = entry(&words, tier, key)?;
            let plane = plane().await?;
            let (peer, doubts) = interpret(&plane, peer).await?;
            let mut report = plane.add_peer(peer).await?;
            report.warnings.extend(doubts);
            report
        }
        PeersVerb::Remove { which } => plane().await?.remove_peer(&which).await?,
        PeersVerb::Forget { addr } => plane().await?.forget_peer(&addr).await?,
    };
    for warning in &report.warnings {
        note(format_args!("warning: {warning}"));
    }
    out.show(&report, || describe(&report));
    Ok(())
}

fn entry(words: &[String], mut tier: Option<Tier>, mut key: Option<NodeId>) -> Result<Peer> {
    let mut addr = None;
    for (position, word) in words.iter().enumerate() {
        let repeated = match (word.parse::<NodeId>(), word.parse::<Tier>()) {
            (Ok(id), _) => key.replace(id).is_some(),
            (_, Ok(named)) => tier.replace(named).is_some(),
            (Err(error), _)
                if (word.starts_with("12D3Koo") && (position > 0 || word.len() >= 52))
                    || (position > 0 && word.len() > 20) =>
            {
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

/// A bare word that stands for a known node means that node's key, and otherwise an address. Also returns
/// warnings about what may not have been meant.
async fn interpret(plane: &Plane, peer: Peer) -> Result<(Peer, Option<String>)> {
    let (Some(word), None) = (peer.addr(), peer.key()) else { return Ok((peer, None)) };
    let is_addr = |other: &str| other.eq_ignore_ascii_case(word) || other.strip_suffix(":7420") == Some(word);
    if let Some(old) = plane.peers().await?.into_iter().find(|old| old.addr.as_deref().is_some_and(is_addr)) {
        let warning = old
            .key
            .map(|key| format!("this replaces the entry that pinned {key}; name the key to keep the pin"));
        return Ok((peer, warning));
    }
    // Anyone can choose a name, so one that reads as a domain or an IP address stays an address.
    let found = if word.contains(['.', ':', '/']) { None } else { Some(plane.node(word).await) };
    match found {
        Some(Ok(node)) if node.name == word || word.len() >= 6 => {
            let warning =
                format!("`{word}` is taken as the node {}; for the address, write {word}:7420", node.id);
            Ok((Peer::by_key(node.id, peer.tier()), Some(warning)))
        }
        Some(Err(error)) if word.starts_with("12D3Koo") => Err(error),
        _ => Ok((peer, None)),
    }
}

async fn list(plane: &Plane, out: Output) -> Result<()> {
    let peers = plane.peers().await?;
    let row = |peer: &moorline::PeerInfo| {
        let trust = if peer.invited {
            "token"
        } else if peer.key.is_some() {
            "key"
        } else {
            "first use"
        };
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
