use std::fs;

use super::*;

const ROWS: TableDefinition<u64, &[u8]> = TableDefinition::new("rows");

fn fresh(dir: &Path) -> (PathBuf, Db) {
    let path = dir.join("db.redb");
    Db::create(&path, |transaction| Ok(transaction.open_table(ROWS).map(drop)?)).unwrap();
    let db = Db::open(&path, 1 << 20).unwrap();
    (path, db)
}

fn put(db: &mut Db, key: u64, value: &[u8]) {
    db.write(|transaction| {
        transaction.open_table(ROWS)?.insert(key, value)?;
        Ok(value.len() as i64)
    })
    .unwrap();
}

fn has(db: &Db, key: u64) -> bool {
    db.read(|transaction| Ok(redb::ReadableTable::get(&transaction.open_table(ROWS)?, key)?.is_some()))
        .unwrap()
}

#[test]
fn after_a_crash_no_flipped_bit_undoes_a_commit_in_silence() {
    let dir = tempfile::tempdir().unwrap();
    let (path, mut db) = fresh(dir.path());
    put(&mut db, 1, b"earlier");
    let before = fs::read(&path).unwrap();
    put(&mut db, 2, b"acknowledged");
    // As a killed process leaves them.
    let after = fs::read(&path).unwrap();
    let witness = fs::read(Witness::path(&path)).unwrap();
    drop(db);

    let changed = (0..after.len()).filter(|at| before.get(*at) != Some(&after[*at]));
    let mut refusals = 0;
    for at in changed.step_by(7) {
        let mut rotten = after.clone();
        rotten[at] ^= 1 << (at % 8);
        fs::write(&path, rotten).unwrap();
        fs::write(Witness::path(&path), &witness).unwrap();
        match Db::open(&path, 0) {
            Ok(db) => assert!(has(&db, 2), "byte {at}"),
            Err(error) => {
                assert_eq!(error.code(), ErrorCode::Damaged, "{error}");
                refusals += usize::from(error.message().contains("acknowledged"));
            }
        }
    }
    assert!(refusals > 0);
}

#[test]
fn a_commit_that_was_cut_short_is_dropped() {
    let dir = tempfile::tempdir().unwrap();
    let (path, mut db) = fresh(dir.path());
    put(&mut db, 1, b"earlier");
    let before = fs::read(&path).unwrap();
    let witness = fs::read(Witness::path(&path)).unwrap();
    put(&mut db, 2, b"torn");
    let header = fs::read(&path).unwrap()[..512].to_vec();
    drop(db);

    fs::write(&path, [&header, &before[512..]].concat()).unwrap();
    fs::write(Witness::path(&path), witness).unwrap();
    let db = Db::open(&path, 0).unwrap();
    assert!(has(&db, 1) && !has(&db, 2));
}

#[test]
fn the_file_shrinks_once_most_of_its_contents_have_gone() {
    let dir = tempfile::tempdir().unwrap();
    let (path, mut db) = fresh(dir.path());
    for key in 0..100 {
        put(&mut db, key, &[7; 200_000]);
    }
    db.write(|transaction| {
        transaction.open_table(ROWS)?.retain(|key, _| key % 33 == 0)?;
        Ok(-96 * 200_000)
    })
    .unwrap();
    let length = || fs::metadata(&path).unwrap().len();
    db.tend().unwrap();
    assert!(length() > 20_000_000, "it waits to see whether the contents grow again");
    db.shrunk_at = Instant::now().checked_sub(SETTLE);
    db.tend().unwrap();
    assert!(length() < 3_000_000, "{}", length());
    assert!(has(&db, 99) && !has(&db, 98));
}
