"""--capture, as tshark reads it."""

import os
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from endpoint import MESSAGE, connected, stream
from network import Host, Network, crossing
from sandbox import TIMEOUT, expect
from stock import cm_example, rping

CM_MESSAGES = {0x10: "REQ", 0x13: "REP", 0x14: "RTU", 0x15: "DREQ", 0x16: "DREP"}
LOOKUP_MESSAGES = {0x17: "SIDR_REQ", 0x18: "SIDR_REP"}
ACK = 0x11
RPING_OPCODES = {0x04: "SEND", 0x0C: "READ", ACK: "ACK"}
SEND_CONTINUATIONS = ("1", "2")  # the opcodes Middle and Last
FIELDS = [
    "frame.protocols",
    "infiniband.bth.opcode",
    "infiniband.bth.psn",
    "infiniband.mad.attributeid",
    "infiniband_sdp.bsdh.mid",
    "_ws.malformed",
]


@dataclass(frozen=True)
class Packet:
    protocols: str
    opcode: int | None
    psn: int | None
    attribute: int | None
    sdp_message: int | None


def capture(host: Host) -> Path:
    file = host.home / "packets.pcap"
    host.options += ["--capture", str(file)]
    return file


def decode(file: Path) -> list[Packet]:
    """The packets of a capture, which must be whole and well formed."""
    command = ["tshark", "-n", "-r", str(file), "-Tfields", "-Eoccurrence=f"]
    command += [f"-e{field}" for field in FIELDS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    expect(done.returncode == 0, f"tshark: {done.stderr}")
    packets = []
    for frame, line in enumerate(done.stdout.splitlines(), 1):
        protocols, *numbers, malformed = line.split("\t")
        # tshark does not reassemble SDP: it reads a header from each packet of a message.
        if protocols.endswith("infiniband_sdp") and numbers[0] in SEND_CONTINUATIONS:
            numbers[-1] = malformed = ""
        expect(numbers[0] and not malformed, f"tshark cannot decode frame {frame}: {line}")
        packets.append(Packet(protocols, *(int(text, 0) if text else None for text in numbers)))
    return packets


def expect_all(found: set[int | None], wanted: dict[int, str]) -> None:
    missing = [name for number, name in wanted.items() if number not in found]
    expect(not missing, f"the capture has no {', '.join(missing)}")


def check_conversation(file: Path, layers: str) -> None:
    packets = decode(file)
    strays = {packet.protocols for packet in packets if not packet.protocols.startswith(layers)}
    expect(not strays, f"expected {layers}, and found {strays}")
    expect_all({packet.attribute for packet in packets}, CM_MESSAGES | LOOKUP_MESSAGES)
    expect_all({packet.opcode for packet in packets}, RPING_OPCODES)
    expect(b"rdma-ping-9:" in file.read_bytes(), "the last ping's bytes are not in the capture")


def keep_capturing(host: Host, *link: str) -> Path:
    """One capture for all the programs to come."""
    file = capture(host)
    host.succeed(host.command("up", *link, "--capture", str(file)))
    return file


def local(network: Network, link: str | None) -> None:
    host = network.host()
    host.options = ["--link", link] if link else []
    host.succeed(["touch", "packets.pcap"])
    file = keep_capturing(host, *host.options)
    expect(file.stat().st_mode & 0o777 == 0o600, "others can read the capture")
    rping(host, host, host.address)
    cm_example(host, host, "udaddy", host.address)
    check_conversation(file, "eth:ethertype:ip:udp:infiniband" if link == "roce" else "erf:infini")


def between_hosts(network: Network, ipv6: bool = False) -> None:
    server, client = network.pair(ipv6=ipv6)
    files = [keep_capturing(host, "--link", "roce") for host in (server, client)]
    with crossing(server, 2 * 10 * 3001):
        rping(server, client, server.address)
    cm_example(server, client, "udaddy", server.address)
    for file in files:
        check_conversation(file, f"eth:ethertype:{'ipv6' if ipv6 else 'ip'}:udp:infiniband")


def killed(network: Network) -> None:
    first, second = network.pair(9000)
    file, count = capture(first), 20
    with connected(first, second) as (sender, receiver):
        pids = [process["pid"] for process in first.status()["processes"]]
        expect(pids, "status shows no program")
        with crossing(first, count * MESSAGE):
            stream(sender, receiver, count)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        expect(sender.program.process.wait(TIMEOUT) != 0, "the program was not killed")
    packets, psns = decode(file), range(count * MESSAGE // 4096)
    missing = set(psns) - {packet.psn for packet in packets if packet.opcode != ACK}
    expect(not missing, f"the capture lacks {len(missing)} of {len(psns)} requests")
    acknowledged = {packet.psn for packet in packets if packet.opcode == ACK}
    expect(psns[-1] in acknowledged, "the capture lacks the last ACK")
