"""TCP programs over SDP, on the packet link."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from captures import capture, decode, expect_all
from framed import REQUESTS
from network import MIB, PORT, Host, Network, converse, crossing, expect_text
from sandbox import PYTHON, expect

STYLES = ["blocking", "non-blocking", "half-close", "exit"]
SDP_MESSAGES = {0x00: "Hello", 0x01: "HelloAck", 0x02: "DisConn", 0xFF: "Data"}
FRAMED_BYTES = sum(map(len, REQUESTS))

Launcher = Callable[[Host, list[str]], list[str]]


def launched(host: Host, command: list[str]) -> list[str]:
    return host.command("sdp", "--mode", "sdp", *host.options, "--", *command)


def preloaded(host: Host, command: list[str]) -> list[str]:
    settings = {"FABRIC": host.fabric, "MODE": "sdp", "LINK": "roce", "ADDR": host.address}
    variables = [f"SOFTIB_{name}={value}" for name, value in settings.items()]
    return ["env", f"LD_PRELOAD={host.home}/libs/libsdp.so", *variables, *command]


@contextmanager
def beside_tcp(hosts: tuple[Host, Host], payload: int) -> Iterator[None]:
    """Checks that the payload crosses, and that TCP sends too few segments to have carried it."""
    before = sum(host.counter("Tcp", "OutSegs") for host in hosts)
    with crossing(hosts[0], payload):
        yield
    segments = sum(host.counter("Tcp", "OutSegs") for host in hosts) - before
    expect(segments * hosts[0].mtu < payload / 20, f"TCP sent {segments} segments")


def expect_roce(receiver: Host, payload: int) -> None:
    """The fabric counts what comes to its UDP port 4791."""
    packets = receiver.packets()["received"]
    expect(packets * 1024 >= payload, f"{packets} packets cannot hold {payload:,} bytes")


def run_iperf3(server: Host, client: Host, launch: Launcher, *options: str) -> int:
    payload = 32 * MIB
    serving = launch(server, ["iperf3", "-s", "-1", "-p", str(PORT)])
    calling = ["iperf3", "-c", server.address, "-p", str(PORT), "-n", str(payload), "--json"]
    # The receiver stops counting when the sender is done, whatever is still in the buffers.
    with beside_tcp((server, client), payload // 2):
        output = converse(server, serving, client, launch(client, [*calling, *options]))[1]
    expect(output.startswith("{"), f"more than a report:\n{output[:1000]}")
    report = json.loads(output)
    expect("error" not in report, f"iperf3: {report.get('error')}")
    received = int(report["end"]["sum_received"]["bytes"])
    expect(received >= payload // 2, f"{received:,} bytes of {payload:,} arrived")
    return received


def run_framed(server: Host, client: Host, launch: Launcher, style: str) -> None:
    script = str(server.binary.with_name("framed.py"))
    serving, calling = (
        launch(host, [PYTHON, script, role, server.address, str(PORT), style])
        for host, role in ((server, "server"), (client, "client"))
    )
    expect_text(converse(server, serving, client, calling)[0], "crossed")


def run_styles(server: Host, client: Host, launch: Launcher) -> None:
    """The client's fabric is not kept up, so it must stay by itself for the last bytes."""
    server.keep_up()
    for style in STYLES:
        with beside_tcp((server, client), FRAMED_BYTES * (1 if style == "exit" else 2)):
            run_framed(server, client, launch, style)
    expect_roce(server, FRAMED_BYTES * len(STYLES))


def iperf3(network: Network) -> None:
    server, client = network.pair()
    for receiver, options in ((server, []), (client, ["-R", "-P", "2"])):
        receiver.keep_up()
        expect_roce(receiver, run_iperf3(server, client, launched, *options))


def framed(network: Network, ipv6: bool = False) -> None:
    run_styles(*network.pair(ipv6=ipv6), launched)


def bare_preload(network: Network) -> None:
    server, client = network.pair()
    for host in (server, client):
        host.succeed([str(host.binary), "install-libs", f"{host.home}/libs"])
    # The libraries start both fabrics.
    run_iperf3(server, client, preloaded)
    run_styles(server, client, preloaded)


def check_capture(file: Path) -> None:
    expect_all({packet.sdp_message for packet in decode(file)}, SDP_MESSAGES)
    size = file.stat().st_size
    expect(size > 2 * FRAMED_BYTES, f"a capture of {size:,} bytes cannot hold the payload")


def local_capture(network: Network) -> None:
    for options in ([], ["--link", "roce"]):
        host = network.host()
        host.options = options
        file = capture(host)
        run_framed(host, host, launched, "blocking")
        check_capture(file)


def capture_between_hosts(network: Network) -> None:
    server, client = network.pair()
    files = [capture(server), capture(client)]
    with beside_tcp((server, client), 2 * FRAMED_BYTES):
        run_framed(server, client, launched, "blocking")
    for file in files:
        check_capture(file)
