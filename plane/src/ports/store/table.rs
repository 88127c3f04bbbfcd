//! How records lie in the store's database.
//!
//! A key is a byte for its space, and then postcard, which writes a number's lowest bits first. In the order of those
//! bytes, consecutive jobs would each lie in a different page, and a long queue would cost a page written for every job.
//! So a key is filed under its space, its length, and the rest of it backwards, which is the order of the numbers.

use moorline_kernel::port::{Batch, Records};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableError, WriteTransaction};

const ROWS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");
/// In a directory of format 1, the records are here, under their keys as they are.
const UNFILED: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");

fn filed(key: &[u8]) -> Vec<u8> {
    let (space, rest) = key.split_first().expect("a key begins with its space");
    [*space, u8::try_from(rest.len()).unwrap_or(u8::MAX)]
        .into_iter()
        .chain(rest.iter().rev().copied())
        .collect()
}

fn unfiled(filed: &[u8]) -> Vec<u8> {
    filed.iter().take(1).chain(filed.iter().skip(2).rev()).copied().collect()
}

pub(super) fn create(transaction: &WriteTransaction) -> Result<(), redb::Error> {
    Ok(transaction.open_table(ROWS).map(drop)?)
}

/// Files the records of format 1, if that is what is here. It is one transaction, so a crash leaves either form whole.
pub(super) fn upgrade(database: &Database) -> Result<(), redb::Error> {
    if let Err(TableError::TableDoesNotExist(_)) = database.begin_read()?.open_table(UNFILED) {
        return Ok(());
    }
    let transaction = database.begin_write()?;
    let (old, mut new) = (transaction.open_table(UNFILED)?, transaction.open_table(ROWS)?);
    for row in old.iter()? {
        let (key, value) = row?;
        new.insert(&filed(key.value())[..], value.value())?;
    }
    drop(new);
    transaction.delete_table(old)?;
    Ok(transaction.commit()?)
}

pub(super) fn read_all(database: &Database) -> Result<Records, redb::Error> {
    let table = database.begin_read()?.open_table(ROWS)?;
    let rows =
        table.iter()?.map(|row| row.map(|(key, value)| (unfiled(key.value()), value.value().to_vec())));
    Ok(rows.collect::<Result<_, _>>()?)
}

pub(super) fn commit(database: &Database, batch: &Batch) -> Result<(), redb::Error> {
    // In the table's order, so that each page is visited once.
    let mut changes = Vec::from_iter(batch.changes.iter().map(|(key, value)| (filed(key), value)));
    changes.sort_unstable_by(|a, b| a.0.cmp(&b.0));

    let transaction = database.begin_write()?;
    let mut table = transaction.open_table(ROWS)?;
    table.retain_in(..&[batch.clear_below][..], |_, _| false)?;
    for (key, value) in changes {
        match value {
            Some(value) => table.insert(&key[..], &value[..])?,
            None => table.remove(&key[..])?,
        };
    }
    drop(table);
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use moorline_kernel::base::codec::{self, Kind};

    use super::*;

    #[test]
    fn numbered_records_lie_in_the_order_of_their_numbers() {
        let numbers = (0..20_000).chain((15..64).flat_map(|bits| [(1u64 << bits) - 1, 1 << bits]));
        // The envelope, which is the same for all, stands in for the space.
        let envelope = codec::encode(Kind::Record, &()).len();
        let keys = numbers.map(|number| filed(&codec::encode(Kind::Record, &number)[envelope - 1..]));
        assert!(keys.is_sorted_by(|a, b| a < b));
    }

    #[test]
    fn a_key_of_any_length_comes_back_as_it_was() {
        for length in 1..600 {
            let key = Vec::from_iter((0..length).map(|at| (at * 7 + length) as u8));
            assert_eq!(unfiled(&filed(&key)), key);
        }
    }
}
