//! Another implementation of libp2p as a peer.

use std::process::Command;

use moorline::NodeId;
use moorline_kernel::base::codec::Kind;
use moorline_kernel::format::numbered;
use moorline_kernel::model::{Chain, Token, Version};
use moorline_kernel::protocol::Protocol;
use moorline_kernel::wire::{Message, ToController, ToHost};
use moorline_tests::{Outcome, until_eq};

use crate::support::*;

#[test]
#[ignore = "needs py-libp2p, in the Python that MOORLINE_TEST_PYTHON names"]
fn py_libp2p_shakes_hands_identifies_and_pings_and_is_refused_as_a_controller() {
    let fleet = fleet();
    let (controller, [host]) = fleet.cluster([""]);
    // It greets the host as a later leader of the host's own cluster would.
    let chain =
        Chain { cluster: controller.invite("").parse::<Token>().unwrap().pass.issuer, links: Vec::new() };
    let hello =
        ToHost::Hello { leadership: Version { epoch: 0, index: u64::MAX }, recovery: 0, nonce: 1, chain };
    let hello =
        hex::encode(Protocol::CURRENT.frame(None, numbered::encode(Kind::Message, &Message::ToHost(hello))));

    let mut python = Command::new(std::env::var_os("MOORLINE_TEST_PYTHON").unwrap_or("python3".into()));
    let report = Outcome::of(python.args([
        "-B",
        "interop/peer.py",
        &format!("{}/p2p/{}", host.listen[0], host.id),
        &hello,
    ]))
    .json();

    assert_eq!(report["key"], host.id.parse::<NodeId>().unwrap().to_hex());
    assert_eq!(
        (&report["agent"], &report["pings"]),
        (&concat!("moorline/", env!("CARGO_PKG_VERSION")).into(), &3.into())
    );
    let protocols = report["protocols"].to_string();
    assert!(protocols.contains("/moorline/kad/1") && !protocols.contains("/ipfs/kad"), "{protocols}");
    let answer = Protocol::CURRENT.read(&hex::decode(report["answer"].as_str().unwrap()).unwrap());
    assert_eq!(answer, Ok(Message::ToController(ToController::NotEnrolled)));

    until_eq(1, || controller.sees(&host)["vitals"]["refused_messages"].clone());
    controller.run(&format!("controllers add {}", report["id"].as_str().unwrap())).error(1, "not-found");
    deploy(&fleet, &controller, "web", IDLE, "");
}
