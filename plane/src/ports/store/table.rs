//! How records lie in the store's database.
//!
//! A key is a byte for its space, and then postcard, which writes a number's lowest bits first. In the order of those
//! bytes, consecutive jobs would each lie in a different page, and a long queue would cost a page written for every job.
//! So a key is filed under its space, its length, and the rest of it backwards, which is the order of the numbers.

use std::collections::BTreeMap;

use moorline_kernel::port::{Batch, Records};
use redb::{
    Database, ReadableDatabase, ReadableTable, ReadableTableMetadata, TableDefinition, TableError,
    WriteTransaction,
};

type Bytes = &'static [u8];

const ROWS: TableDefinition<Bytes, Bytes> = TableDefinition::new("rows");
/// In a directory of format 1, the records are here, under their keys as they are.
const UNFILED: TableDefinition<Bytes, Bytes> = TableDefinition::new("records");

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

pub(super) fn read_all(database: &Database) -> Result<Records, redb::Error> {
    let transaction = database.begin_read()?;
    match transaction.open_table(ROWS) {
        Err(TableError::TableDoesNotExist(_)) => read(&transaction.open_table(UNFILED)?, <[u8]>::to_vec),
        table => read(&table?, unfiled),
    }
}

fn read(
    table: &impl ReadableTable<Bytes, Bytes>,
    key_of: fn(&[u8]) -> Vec<u8>,
) -> Result<Records, redb::Error> {
    let rows = table.iter()?.map(|row| row.map(|(key, value)| (key_of(key.value()), value.value().to_vec())));
    Ok(rows.collect::<Result<_, _>>()?)
}

/// A store of format 1 is refiled by its first batch. So that is as atomic as any other, and waits out a full disk too.
pub(super) fn commit(database: &Database, batch: &Batch) -> Result<(), redb::Error> {
    // In the table's order, so that each page is visited once.
    let changes = BTreeMap::from_iter(batch.changes.iter().map(|(key, value)| (filed(key), value)));

    let transaction = database.begin_write()?;
    let mut table = transaction.open_table(ROWS)?;
    if table.is_empty()? {
        let old = transaction.open_table(UNFILED)?;
        for (key, value) in read(&old, filed)? {
            table.insert(&key[..], &value[..])?;
        }
        transaction.delete_table(old)?;
    }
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

    #[test]
    fn format_1_is_read_as_it_is_and_refiled_whole_by_the_first_batch() {
        let database =
            Database::builder().create_with_backend(redb::backends::InMemoryBackend::new()).unwrap();
        let mut records = Records::from_iter((0..=255).map(|byte| (vec![20, byte, 1], vec![byte])));
        let transaction = database.begin_write().unwrap();
        for (key, value) in &records {
            transaction.open_table(UNFILED).unwrap().insert(&key[..], &value[..]).unwrap();
        }
        transaction.commit().unwrap();
        assert_eq!(read_all(&database).unwrap(), records);

        // Once the table is empty again, nothing of the old one may come back.
        while !records.is_empty() {
            let gone = records.split_off(&vec![20, (records.len() / 2) as u8]);
            let changes = gone.into_keys().map(|key| (key, None)).collect();
            commit(&database, &Batch { clear_below: 0, changes: std::sync::Arc::new(changes) }).unwrap();
            assert_eq!(read_all(&database).unwrap(), records);
        }
        commit(&database, &Batch::default()).unwrap();
        assert_eq!(read_all(&database).unwrap(), records);
    }
}
