"""An independent libp2p peer. It meets the node at a multiaddr, sends it one frame, and prints what came of it."""

import json
import sys

import multiaddr  # type: ignore[import-untyped]
import trio
from libp2p import new_host
from libp2p.abc import INetStream
from libp2p.crypto.ed25519 import create_new_key_pair
from libp2p.custom_types import TProtocol
from libp2p.host.ping import PingService
from libp2p.identity.identify.identify import ID as IDENTIFY
from libp2p.identity.identify.identify import parse_identify_response
from libp2p.peer.peerinfo import info_from_p2p_addr
from libp2p.utils.varint import decode_uvarint_from_stream, encode_uvarint

CONTROL = TProtocol("/moorline/control/1")


async def read_exactly(stream: INetStream, length: int) -> bytes:
    data = b""
    while len(data) < length:
        data += await stream.read(length - len(data))
    return data


async def main(address: str, frame: bytes) -> None:
    host = new_host(key_pair=create_new_key_pair())
    node = info_from_p2p_addr(multiaddr.Multiaddr(address))
    with trio.fail_after(30):
        async with host.run(listen_addrs=[multiaddr.Multiaddr("/ip4/127.0.0.1/tcp/0")]):
            await host.connect(node)

            stream = await host.new_stream(node.peer_id, [IDENTIFY])
            length = await decode_uvarint_from_stream(stream)
            identity = parse_identify_response(encode_uvarint(length) + await read_exactly(stream, length))
            pings = await PingService(host).ping(node.peer_id, 3)

            # Each end sends its site, and then frames.
            control = await host.new_stream(node.peer_id, [CONTROL])
            await control.write(bytes(8) + len(frame).to_bytes(4, "big") + frame)
            await read_exactly(control, 8)
            answer = await read_exactly(control, int.from_bytes(await read_exactly(control, 4), "big"))

    report = {
        "id": str(host.get_id()),
        "agent": identity.agent_version,
        "key": identity.public_key[4:].hex(),
        "protocols": list(identity.protocols),
        "pings": len(pings),
        "answer": answer.hex(),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    trio.run(main, sys.argv[1], bytes.fromhex(sys.argv[2]))
