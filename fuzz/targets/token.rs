//! Any text, and any bytes under a true checksum, is refused or is a token whose terms are signed.
#![no_main]

use moorline_fuzz::envelope;
use moorline_kernel::base::codec::{self, Kind};
use moorline_kernel::model::{Terms, Token};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut summed = envelope(Kind::Token, bytes);
    summed.extend(&blake3::hash(&summed).as_bytes()[..5]);
    for text in [
        String::from_utf8_lossy(bytes).into_owned(),
        format!("moorline1{}", data_encoding::BASE32_NOPAD.encode(&summed)),
    ] {
        if let Ok(token) = text.parse::<Token>() {
            assert!(token.pass.terms().is_some());
            assert_eq!(token.to_text().parse(), Ok(token));
        }
    }
    // Anyone can sign terms.
    let _ = codec::decode::<Terms>(Kind::Signed, &envelope(Kind::Signed, bytes));
});
