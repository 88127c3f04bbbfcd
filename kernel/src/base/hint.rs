use std::fmt;

/// Something that only saves time or memory, and that a restart forgets. It is left out when its owner is printed, so
/// that owners with the same content print alike.
#[derive(Default)]
pub(crate) struct Hint<T>(pub T);

impl<T> fmt::Debug for Hint<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
