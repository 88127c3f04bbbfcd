//! In the place of `pull.rs`, without the `images` feature.

use std::path::PathBuf;

use moorline_kernel::base::{Error, ErrorCode};
use moorline_kernel::model::Image;

use super::Plane;
use super::content::Uploads;
use super::pull_order::{PullOrder, PullProgress, Pulled};

fn refusal() -> Error {
    ErrorCode::Incompatible
        .with("the program that would read the image was built without moorline's `images` feature")
}

pub(super) async fn from_registry(
    _: &Plane,
    _: PullOrder,
    _: impl Fn(&PullProgress),
) -> Result<Pulled, Error> {
    Err(refusal())
}

pub(super) async fn from_archive(_: &Plane, _: PathBuf, _: &mut Uploads) -> Result<Image, Error> {
    Err(refusal())
}
