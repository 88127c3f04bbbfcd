use std::process::Child;

/// A child of the application's process. It is waited for by id, so that the application's other
/// children are left to the application.
pub(crate) struct Unreaped(pub Option<Child>);

impl Drop for Unreaped {
    fn drop(&mut self) {
        // The node has gone and the process carries on. The keeper must not end as a zombie in it.
        if let Some(mut child) = self.0.take() {
            let _ = std::thread::Builder::new()
                .name("moorline-reaper".into())
                .stack_size(64 << 10)
                .spawn(move || child.wait());
        }
    }
}
