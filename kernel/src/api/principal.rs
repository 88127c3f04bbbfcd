//! Who asks, and what a request needs of them.

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

use crate::base::{Error, ErrorCode, clip};

/// Who makes a request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
pub struct Principal {
    /// As the audit log will have it.
    #[n(0)]
    pub name: String,
    #[n(1)]
    pub permission: Permission,
}

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Encode, Decode)]
#[cbor(flat)]
pub enum Permission {
    /// To see the cluster's state, and no credential.
    #[n(0)]
    View,
    /// To run, change and stop work.
    #[n(1)]
    Operate,
    /// To decide whom the cluster trusts, and to hold its credentials.
    #[n(2)]
    Administer,
}

/// What a request takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Needs {
    pub permission: Permission,
    /// It changes something, and so needs a quorum and a receipt.
    pub writes: bool,
}

impl Principal {
    /// The application that links Moorline, and whoever may open the admin socket.
    pub fn administrator(name: impl Into<String>) -> Self {
        Self { name: name.into(), permission: Permission::Administer }
    }

    pub fn check(&self, needs: Needs) -> Result<(), Error> {
        if self.permission < needs.permission {
            return Err(
                ErrorCode::Forbidden.with(format!("`{}` is not allowed to do that", clip(&self.name, 80)))
            );
        }
        Ok(())
    }
}
