//! Why a connection or a stream could not be made.

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("the address is this node's own")]
    Myself,
    #[error("{0}")]
    Other(String),
}

/// The innermost cause, which is where libp2p keeps the part that a person can use.
pub(crate) fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).filter(|text| !text.is_empty()).last().unwrap_or_default()
}
