//! The results of recent calls, so that a call which is tried again takes effect once.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};

use crate::api::Reply;
use crate::base::{Error, ErrorCode};
use crate::format::{TableId, numbered};
use crate::io::{Rows, Table};
use crate::limits;
use crate::model::{CallKey, Version};

/// By the `boot` of a [`CallKey`].
#[derive(Debug)]
pub(crate) struct Receipts(Table<u64, Results>);

/// The calls of one start of one controller.
#[derive(Debug, Default, Encode, Decode)]
struct Results {
    #[n(0)]
    used: Version,
    #[n(1)]
    floor: u64,
    #[cbor(n(2), with = "numbered::json")]
    results: BTreeMap<u64, Result<Reply, Error>>,
}

impl Receipts {
    pub fn new() -> Self {
        Self(Table::new(TableId::Receipts))
    }

    pub fn tables(&mut self) -> [&mut dyn Rows; 1] {
        [&mut self.0]
    }

    pub fn get(&self, call: CallKey) -> Option<&Result<Reply, Error>> {
        self.0.get(&call.boot)?.results.get(&call.seq)
    }

    /// The answer to a call that must not be run now.
    pub fn settled(&self, call: CallKey) -> Option<Result<Reply, Error>> {
        let abandoned = self.0.get(&call.boot).is_some_and(|results| call.seq < results.floor);
        self.get(call)
            .cloned()
            .or_else(|| abandoned.then(|| Err(ErrorCode::Timeout.with("the caller has stopped waiting"))))
    }

    pub fn keep(&mut self, call: CallKey, version: Version, result: Result<Reply, Error>) {
        if !self.0.contains_key(&call.boot) {
            self.open_session(call.boot);
        }
        let row = self.0.get_mut(&call.boot).expect("it is open");
        row.used = version;
        row.floor = call.floor.max(row.floor);
        while let Some(settled) = row.results.first_entry().filter(|first| *first.key() < row.floor) {
            drop(settled.remove());
        }
        row.results.insert(call.seq, result);
    }

    fn open_session(&mut self, boot: u64) {
        if self.0.len() >= limits::CALL_SESSIONS
            && let Some((&oldest, _)) = self.0.iter().min_by_key(|(_, row)| row.used)
        {
            self.0.remove(&oldest);
        }
        self.0.insert(boot, Results::default());
    }
}
