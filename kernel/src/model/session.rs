use minicbor::{Decode, Encode};

/// Both sides contribute a fresh random number, so nothing recorded earlier belongs to a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Session {
    #[n(0)]
    pub nonce: u64,
    #[n(1)]
    pub boot: u64,
}
