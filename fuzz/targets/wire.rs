//! Any frame is refused, or means the same after it is written again. So does what a signature would cover.
#![no_main]

use moorline_fuzz::envelope;
use moorline_kernel::base::codec::Kind;
use moorline_kernel::format::numbered;
use moorline_kernel::protocol::Protocol;
use moorline_kernel::wire::{Description, Desired};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let protocol = Protocol::CURRENT;
    let _ = protocol.read(bytes);
    if let Ok(message) = protocol.read(&protocol.frame(None, envelope(Kind::Message, bytes))) {
        let written = numbered::encode(Kind::Message, &message);
        let again =
            protocol.read(&protocol.frame(None, written.clone())).expect("what was written can be read");
        assert_eq!(numbered::encode(Kind::Message, &again), written);
    }
    let signed = envelope(Kind::Statement, bytes);
    if let Ok(description) = numbered::decode::<Description>(Kind::Statement, &signed) {
        let _ = description.facts.validate();
    }
    if let Ok(desired) = numbered::decode::<Desired>(Kind::Statement, &signed) {
        assert_eq!(
            numbered::decode(Kind::Statement, &numbered::encode(Kind::Statement, &desired)),
            Ok(desired)
        );
    }
});
