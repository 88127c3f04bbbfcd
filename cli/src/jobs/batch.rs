//! The jobs of one command, at some stage.

pub(super) struct Batch<T> {
    pub items: Vec<T>,
    /// They came from a file that spells them as a list, if only of one.
    pub is_list: bool,
}
