"""The test plays a QP's peer, and sends its own softib packets that are wrong in one way each."""

import socket
import struct
import zlib
from dataclasses import dataclass, replace

from endpoint import Card, endpoint
from network import ROCE_PORT, Host, Network, administer, crossing, wait_until
from sandbox import TIMEOUT, expect

PEER, STRANGER = "192.0.2.200", "192.0.2.201"
PEER_QPN, PSN = 0x123, 1000
WRITE_ONLY, ACKNOWLEDGE, RESERVED_OPCODE = 0x0A, 0x11, 0x1F
ACCESS_NAK = 0x62
IP_MTU_DISCOVER, IP_PMTUDISC_DO = 10, 2
PAYLOAD = b"\xa5" * 64


@dataclass(frozen=True)
class Write:
    target: str
    card: Card
    source: str = PEER
    opcode: int = WRITE_ONLY
    pkey: int = 0xFFFF
    psn: int = PSN
    cut_to: int | None = None
    icrc_flip: int = 0

    def encode(self) -> bytes:
        qpn, key, address = self.card
        bth = struct.pack(">BBHII", self.opcode, 0, self.pkey, qpn, 1 << 31 | self.psn)
        packet = (bth + struct.pack(">QII", address, key, len(PAYLOAD)) + PAYLOAD)[: self.cut_to]
        # The fields that a router may change count as ones.
        length = 8 + len(packet) + 4
        ip = struct.pack(">BBHHHBBH", 0x45, 0xFF, 20 + length, 0, 0x4000, 0xFF, 17, 0xFFFF)
        ip += socket.inet_aton(self.source) + socket.inet_aton(self.target)
        udp = struct.pack(">4H", ROCE_PORT, ROCE_PORT, length, 0xFFFF)
        icrc = zlib.crc32(b"\xff" * 8 + ip + udp + packet[:4] + b"\xff" + packet[5:])
        return packet + struct.pack("<I", icrc ^ self.icrc_flip)


def bind(address: str) -> socket.socket:
    administer(f"ip address add {address}/24 dev bridge0")
    udp = socket.socket(type=socket.SOCK_DGRAM)
    # This makes IPv4's ID 0, which the ICRC covers.
    udp.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO)
    udp.bind((address, ROCE_PORT))
    udp.settimeout(TIMEOUT)
    return udp


def counted(host: Host, sender: socket.socket, packet: bytes) -> dict[str, int]:
    """What one packet adds to the counters of faults."""
    before = host.packets()
    with crossing(host, len(packet) + 1):
        sender.sendto(packet, (host.address, ROCE_PORT))
        wait_until(lambda: host.packets()["received"] > before["received"], "the packet")
    changes = {name: count - before[name] for name, count in host.packets().items()}
    return {name: n for name, n in changes.items() if n and name not in ("received", "sent")}


def syndrome(peer: socket.socket, psn: int) -> int:
    """Of the next packet, which must acknowledge `psn`."""
    answer = peer.recv(2048)
    opcode, qpn, found, code = struct.unpack_from(">B3xIIB", answer)
    expect((opcode, qpn, found) == (ACKNOWLEDGE, PEER_QPN, psn), f"the answer is {answer.hex()}")
    return int(code)


def each_is_counted(network: Network) -> None:
    host = network.host()
    with bind(PEER) as peer, bind(STRANGER) as stranger, endpoint(host) as target:
        card = target.card
        target.connect(PEER, Card(PEER_QPN, 0, 0), PSN)
        right = Write(host.address, card)

        def check(name: str, counter: str, packet: bytes, sender: socket.socket = peer) -> None:
            before = target.ask("bytes-set")
            changes = counted(host, sender, packet)
            expect(changes == {counter: 1}, f"{name}: counted as {changes}, not {counter}")
            expect(target.ask("bytes-set") == before, f"{name}: the memory changed")

        check("empty", "bad_icrc", b"")
        check("short", "bad_icrc", right.encode()[:9])
        check("wrong ICRC", "bad_icrc", replace(right, icrc_flip=0x5A5A5A5A).encode())
        check("half a RETH", "malformed", replace(right, cut_to=20).encode())
        check("reserved opcode", "malformed", replace(right, opcode=RESERVED_OPCODE).encode())
        check("wrong P_Key", "wrong_partition", replace(right, pkey=0x8123).encode())
        check("wrong source", "wrong_source", replace(right, source=STRANGER).encode(), stranger)
        unknown = card._replace(qpn=card.qpn + 77)
        check("unknown QP", "unmatched", replace(right, card=unknown).encode())
        expect(host.packets()["sent"] == 0, "one of them got an answer")

        changes = counted(host, peer, right.encode())
        expect(not changes, f"the right packet was counted as {changes}")
        expect(syndrome(peer, PSN) < 0x20, "the right packet got a NAK")
        expect(target.ask("bytes-set") == len(PAYLOAD), "the right packet did not land")

        # Last, since it breaks the connection.
        forged = Card(card.qpn, card.key ^ 0x5A5A00, card.address + len(PAYLOAD))
        check("wrong R_Key", "wrong_key", replace(right, card=forged, psn=PSN + 1).encode())
        expect(syndrome(peer, PSN + 1) == ACCESS_NAK, "a wrong R_Key got no access NAK")
