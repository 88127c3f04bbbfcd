//! Reads a trust bundle.

use std::path::Path;

use moorline_kernel::api::TrustBundle;
use moorline_kernel::base::{Error, ErrorCode, clip};

use super::text::Text;

/// Reads the JSON that `moorline federation export` prints. This blocks.
pub fn read_bundle(path: impl AsRef<Path>) -> Result<TrustBundle, Error> {
    let text = Text::read_valid(path.as_ref(), 1 << 20)?;
    let invalid = |why: String| {
        ErrorCode::InvalidFile.with(format!(
            "{}: it is not a trust bundle: {}",
            text.path.display(),
            clip(&why, 400)
        ))
    };
    let bundle: TrustBundle = serde_json::from_str(&text.body).map_err(|error| invalid(error.to_string()))?;
    bundle.validate().map_err(|error| invalid(error.to_string()))?;
    Ok(bundle)
}
