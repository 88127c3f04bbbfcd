//! The frozen reader of release 1, whose rows and log entries were postcard.
//!
//! Each field has kept its position as its number. So the shape of the old bytes is all that it takes to
//! rewrite them, and nothing here changes when a type gains a field.

use std::collections::BTreeMap;

use self::transcode::{array_of, to_numbered};
use crate::base::codec::{DecodeError, Kind};
use crate::base::{Error, ErrorCode, codec};
use crate::format::TableId;

mod shapes;
mod transcode;

pub(crate) use self::shapes::{CUTOVER_EDITS, JOB_KIND, KEYED_ORDER, PEER_LIST};
pub(crate) use self::transcode::{Shape, to_postcard};

type Rows = BTreeMap<Vec<u8>, Vec<u8>>;

/// The version of all that release 1 wrote.
pub const VERSION: u8 = 1;

/// Whether these are rows of release 1. A store is converted in one write, so it never has both sorts.
pub fn wrote(rows: &Rows) -> bool {
    rows.keys().next().is_some_and(|key| TableId::prefix_length(key) == 1)
}

/// A store's rows, or a backup's, in the present format.
pub fn convert_rows(old: &Rows) -> Result<Rows, Error> {
    let mut rows = Rows::new();
    for (key, value) in old {
        convert_row(key, value, &mut rows).ok_or_else(|| {
            ErrorCode::Damaged.with(format!("the record {} of release 1 cannot be read", hex::encode(key)))
        })?;
    }
    Ok(rows)
}

fn convert_row(key: &[u8], value: &[u8], rows: &mut Rows) -> Option<()> {
    let (space, key) = key.split_first()?;
    let mut body = codec::current_body(Kind::Record, value).ok()?;
    let mut add = |table: TableId, body: Vec<u8>| {
        rows.insert([&table.prefix(), key].concat(), in_envelope(Kind::Row, &body));
    };
    if *space == shapes::CLUSTER_SPACE {
        let fields: Vec<_> = shapes::CLUSTER
            .iter()
            .map(|(table, shape)| Some((*table, to_numbered(*shape, &mut body)?)))
            .collect::<Option<_>>()?;
        for (table, _) in &fields {
            let own = fields.iter().filter(|(other, _)| other == table);
            add(*table, array_of(own.map(|(_, field)| field.clone()).collect()));
        }
    } else {
        let (_, table, shape) = shapes::TABLES.iter().find(|(known, ..)| known == space)?;
        add(*table, to_numbered(*shape, &mut body)?);
    }
    body.is_empty().then_some(())
}

/// A log entry in the present format.
pub fn convert_entry(old: &[u8]) -> Result<Vec<u8>, DecodeError> {
    let mut body = codec::body(Kind::Entry, old)?;
    let entry = to_numbered(shapes::ENTRY, &mut body).filter(|_| body.is_empty());
    Ok(in_envelope(Kind::Entry, &entry.ok_or(DecodeError::Malformed)?))
}

fn in_envelope(kind: Kind, body: &[u8]) -> Vec<u8> {
    codec::envelope(Vec::new(), kind, |header| [&header, body].concat())
}
