//! Any text is refused, or is an image's name that reads back the same and that a client can be made for.
#![no_main]

use moorline_image::{Reference, Registry};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(reference) = text.parse::<Reference>() {
        assert_eq!(reference.to_string().parse().as_ref(), Ok(&reference));
        assert!(!reference.repository.contains("..") && !reference.registry.contains(['/', '@', '#', '?']));
        // This sends nothing.
        Registry::new(reference, None, false);
    }
});
