//! Release 1's backups: pages of rows in the clear, and then one seal. They hold no blobs.

use serde::Deserialize;

use crate::api::BackupSummary;
use crate::base::codec::{self, Kind};
use crate::base::{ClusterId, Error, ErrorCode, NodeId, Sealed, Signable, Signed};
use crate::format::release_1;
use crate::ledger::Ledger;
use crate::model::Row;
use crate::port::Records;

#[derive(Deserialize)]
enum Part {
    Rows(Vec<Row>),
    Seal { cluster: ClusterId, controller: NodeId, contents: Signed<Contents> },
}

#[derive(Debug, serde::Serialize, Deserialize)]
pub(super) struct Contents {
    time_ms: u64,
    pub recovery_key: NodeId,
    pub controller_key: Sealed,
    /// Of every byte before the seal.
    digest: [u8; 32],
}

impl Signable for Contents {
    const DOMAIN: &'static str = "moorline/backup/1";
    type Encoding = codec::Fixed;
}

/// Returns its controller, what that signed, and its ledger.
pub(super) fn read(file: &[u8]) -> Result<(NodeId, Contents, BackupSummary, Ledger), Error> {
    let mut rows = Records::new();
    let mut rest = file;
    let (cluster, controller, contents) = loop {
        let (part, after) = codec::split_first(rest);
        match codec::body(Kind::Backup, part).and_then(codec::decode_bare) {
            Ok(Part::Rows(page)) => rows.extend(page.into_iter().map(|row| (row.key, row.value))),
            Ok(Part::Seal { cluster, controller, contents }) if after.is_empty() => {
                break (cluster, controller, contents);
            }
            _ => return Err(not_whole()),
        }
        rest = after;
    };
    let contents = contents
        .open(controller, cluster)
        .filter(|contents| blake3::hash(&file[..file.len() - rest.len()]) == contents.digest)
        .ok_or_else(altered)?;
    let ledger = Ledger::load(&release_1::convert_rows(&rows)?)?;
    let summary = ledger.summary(contents.time_ms);
    Ok((controller, contents, summary, ledger))
}

pub(super) fn not_whole() -> Error {
    ErrorCode::Damaged.with("it is not a backup, or not a whole one")
}

pub(super) fn altered() -> Error {
    ErrorCode::Damaged.with("it differs from what its controller signed")
}
