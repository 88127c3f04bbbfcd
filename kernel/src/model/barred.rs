use std::fmt;

use minicbor::{Decode, Encode};

/// Why a host will not run a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(flat)]
pub enum Barred {
    #[n(0)]
    Bare,
    #[n(1)]
    Unsigned,
    #[n(2)]
    Platform,
    #[n(3)]
    TooLarge,
    /// The process names less isolation than the host's owner demands.
    #[n(4)]
    BelowFloor,
    /// The host cannot enforce `standard`.
    #[n(5)]
    Unconfinable,
    /// The host cannot enforce `strict`.
    #[n(6)]
    NotStrict,
    #[n(7)]
    OneUser,
    /// The process would be `strict` there, and asks for what that level does not have.
    #[n(8)]
    Strict,
    /// The host wants signatures, and an image has none.
    #[n(9)]
    UnsignedImage,
    #[n(10)]
    NoContainers,
    #[n(11)]
    ImagePlatform,
}

impl Barred {
    /// Whether it lies with the machine, rather than with its owner.
    pub(crate) fn is_inability(self) -> bool {
        matches!(self, Self::Unconfinable | Self::NotStrict | Self::NoContainers)
    }
}

impl fmt::Display for Barred {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bare => {
                "running only packages, with no command check, and only the variables that `pack --env` has named; \
                 `command`, `image` and `files` are refused too"
            }
            Self::Unsigned => "trusting none of the package's signers",
            Self::Platform => "of an OS or architecture that the package has no entry point for",
            Self::TooLarge => "keeping a package cache that is smaller than the package or the image",
            Self::BelowFloor => "demanding more `isolation` than it names, by --min-isolation",
            Self::Unconfinable => {
                "unable to confine a process; allow user namespaces or Landlock there, run its node as root, or \
                 choose --isolation none"
            }
            Self::NotStrict => "unable to enforce `strict`; allow user namespaces there, or run its node as root",
            Self::OneUser => {
                "running all work as one user, with no `user` or `capabilities`; those take a node that is root, \
                 without --run-as"
            }
            Self::Strict => "running it as `strict`, which has no `writable` and no `user`",
            Self::UnsignedImage => "running only what its --trust-signer has signed, which no image is",
            Self::NoContainers => {
                "unable to run containers; that takes Linux 5.12, the `images` feature, root or user namespaces, and \
                 no --run-as"
            }
            Self::ImagePlatform => {
                "of an architecture that the image was not pulled for; if it has one, apply or submit it again"
            }
        })
    }
}
