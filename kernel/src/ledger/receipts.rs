//! The results of recent calls, so that a call which is tried again takes effect once.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{CallKey, Ledger};
use crate::api::Reply;
use crate::base::{Error, ErrorCode, codec};
use crate::limits;
use crate::model::Version;

/// The calls of one start of one controller.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Receipts {
    used: Version,
    floor: u64,
    #[serde(with = "codec::json")]
    results: BTreeMap<u64, Result<Reply, Error>>,
}

impl Ledger {
    pub(crate) fn receipt(&self, call: CallKey) -> Option<&Result<Reply, Error>> {
        self.receipts.get(&call.boot)?.results.get(&call.seq)
    }

    pub(super) fn once(
        &mut self,
        call: CallKey,
        run: impl FnOnce(&mut Self) -> Result<Reply, Error>,
    ) -> Result<Reply, Error> {
        if let Some(result) = self.receipt(call) {
            return result.clone();
        }
        if self.receipts.get(&call.boot).is_some_and(|receipts| call.seq < receipts.floor) {
            return Err(ErrorCode::Timeout.with("the caller has stopped waiting"));
        }
        let result = run(self);
        let mut receipts = self.receipts.remove(&call.boot).unwrap_or_default();
        (receipts.used, receipts.floor) = (self.cluster.version, call.floor.max(receipts.floor));
        receipts.results = receipts.results.split_off(&receipts.floor);
        receipts.results.insert(call.seq, result.clone());
        if self.receipts.len() >= limits::CALL_SESSIONS
            && let Some((&oldest, _)) = self.receipts.iter().min_by_key(|(_, receipts)| receipts.used)
        {
            self.receipts.remove(&oldest);
        }
        self.receipts.insert(call.boot, receipts);
        result
    }
}
