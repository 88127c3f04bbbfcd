//! How records lie in the store's database.
//!
//! A key is its table's number, and then postcard, which writes a number's lowest bits first. In the order of those
//! bytes, consecutive jobs would each lie in a different page, and a long queue would cost a page written for every job.
//! So a key is filed under its table, its length, and the rest of it backwards, which is the order of the numbers.

use std::collections::BTreeMap;

use moorline_kernel::format::TableId;
use moorline_kernel::port::{Batch, Records};
use redb::{ReadTransaction, ReadableTable, TableDefinition, WriteTransaction};

type Bytes = &'static [u8];

const ROWS: TableDefinition<Bytes, Bytes> = TableDefinition::new("rows");
fn filed(key: &[u8]) -> Vec<u8> {
    let (table, rest) = key.split_at(TableId::prefix_length(key));
    let length = u8::try_from(rest.len()).unwrap_or(u8::MAX);
    table.iter().chain([&length]).chain(rest.iter().rev()).copied().collect()
}

fn unfiled(filed: &[u8]) -> Vec<u8> {
    let table = TableId::prefix_length(filed);
    filed.iter().take(table).chain(filed.iter().skip(table + 1).rev()).copied().collect()
}

pub(super) fn create(transaction: &WriteTransaction) -> Result<(), redb::Error> {
    Ok(transaction.open_table(ROWS).map(drop)?)
}

pub(super) fn read_all(transaction: &ReadTransaction) -> Result<Records, redb::Error> {
    let table = transaction.open_table(ROWS)?;
    let rows =
        table.iter()?.map(|row| row.map(|(key, value)| (unfiled(key.value()), value.value().to_vec())));
    Ok(rows.collect::<Result<_, _>>()?)
}

pub(super) fn weight(key: &[u8], value: &[u8]) -> i64 {
    (key.len() + value.len()) as i64
}

/// Returns by how much the records' weight has grown.
pub(super) fn write(transaction: &WriteTransaction, batch: &Batch) -> Result<i64, redb::Error> {
    // In the table's order, so that each page is visited once.
    let changes = BTreeMap::from_iter(batch.changes.iter().map(|(key, value)| (filed(key), (key, value))));
    let mut table = transaction.open_table(ROWS)?;
    let mut growth = 0;
    table.retain_in(..&[batch.clear_below][..], |filed, value| {
        growth -= weight(&unfiled(filed), value);
        false
    })?;
    for (filed, (key, value)) in changes {
        let old = match value {
            Some(value) => table.insert(&filed[..], &value[..])?,
            None => table.remove(&filed[..])?,
        };
        growth +=
            value.as_ref().map_or(0, |new| weight(key, new)) - old.map_or(0, |old| weight(key, old.value()));
    }
    Ok(growth)
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn numbered_records_lie_in_the_order_of_their_numbers() {
        let numbers = (0..20_000).chain((15..64).flat_map(|bits| [(1u64 << bits) - 1, 1 << bits]));
        let keys = numbers.map(|number: u64| filed(&TableId::Jobs.key(&number)));
        assert!(keys.is_sorted_by(|a, b| a < b));
    }

    #[test]
    fn a_key_of_any_length_comes_back_as_it_was() {
        for length in 2..600 {
            let key = Vec::from_iter((0..length).map(|at| (at * 7 + length) as u8));
            assert_eq!(unfiled(&filed(&key)), key);
        }
    }
}
