"""Debian's RDMA programs between hosts."""

import re
from contextlib import ExitStack, nullcontext

from network import (
    MIB,
    PORT,
    Host,
    Network,
    administer,
    converse,
    crossing,
    expect_text,
    wait_until,
)
from sandbox import expect, tail

BULK = 65536
EXAMPLE_PORTS = {"ucmatose": 7471, "udaddy": 7174}


def pingpong(server: Host, client: Host, kind: str, size: int, options: str = "") -> None:
    count = 200
    line = f"ibv_{kind}_pingpong -g 1 -c -e -s {size} -n {count} {options}"
    with nullcontext() if server is client else crossing(server, 2 * size * count):
        outputs = converse(
            server, server.verbs(line), client, client.verbs(f"{line} {server.ipv4}")
        )
    for output in outputs:
        expect_text(output, f"{count} iters in")
        # It reports wrong bytes, and still succeeds.
        expect("invalid data" not in output, f"{line}:\n{tail(output)}")


def pingpongs(network: Network, ipv6: bool = False) -> None:
    server, client = network.pair(ipv6=ipv6)
    for kind, size in (("rc", 8192), ("uc", 8192), ("ud", 1000), ("srq", 8192)):
        pingpong(server, client, kind, size)


def perftest_line(program: str, size: int, count: int) -> str:
    sized = "" if "atomic" in program else f"-s {size}"
    return f"{program} -F -n {count} {sized}"


def expect_row(output: str, size: int, count: int) -> None:
    found = re.search(rf"^ *{size} +{count} ", output, re.MULTILINE)
    expect(found, f"no result for {count} messages of {size} bytes:\n{tail(output)}")


def perftest(server: Host, client: Host, program: str, size: int, count: int, qps: int = 1) -> None:
    line = perftest_line(program, size, count) + (f" -q {qps}" if qps > 1 else "")
    with crossing(server, size * count * qps):
        calling = client.verbs(f"{line} {server.ipv4}")
        expect_row(converse(server, server.verbs(line), client, calling)[1], size, count * qps)


def perftests(network: Network, ipv6: bool = False) -> None:
    server, client = network.pair(ipv6=ipv6)
    # Debian's perftest gives rdma_cm only IPv4 addresses.
    for addressing in ["-x 1 --ipv6"] if ipv6 else ["-x 1", "-R"]:
        for operation in ("send", "write", "read", "atomic"):
            size = 8 if operation == "atomic" else BULK
            perftest(server, client, f"ib_{operation}_bw {addressing}", size, 200)
    perftest(server, client, "ib_send_lat -x 1", 64, 50)


def rping(server: Host, client: Host, address: str) -> None:
    line = f"rping -V -v -C 10 -S 3001 -p {PORT} -a {address}"
    outputs = converse(server, server.verbs(f"{line} -s"), client, client.verbs(f"{line} -c"))
    for output in outputs:
        expect_text(output, "rdma-ping-9:")


def cm_example(server: Host, client: Host, program: str, address: str) -> None:
    line = f"{program} -c 4 -C 10 -S 1000"
    serving, calling = server.verbs(f"{line} -b {address}"), client.verbs(f"{line} -s {address}")
    for output in converse(server, serving, client, calling, EXAMPLE_PORTS[program]):
        expect_text(output, "data transfers complete", "return status 0")


def rdmacm(network: Network, ipv6: bool = False) -> None:
    server, client = network.pair(ipv6=ipv6)
    with crossing(server, 2 * 10 * 3001):
        rping(server, client, server.address)
    for program in EXAMPLE_PORTS:
        with crossing(server, 2 * 4 * 10 * 1000):
            cm_example(server, client, program, server.address)


def multicast(network: Network, ipv6: bool = False) -> None:
    """Each member gets each datagram once, on the sender's host too."""
    sender, *others = (network.host(ipv6=ipv6) for _ in range(3))
    group = "ff05::1:2" if ipv6 else "239.1.2.3"

    def mckey(host: Host, options: str = "") -> list[str]:
        return host.verbs(f"stdbuf -oL mckey -m {group} -b {host.address} -C 10 {options}")

    def has_joined(host: Host) -> bool:
        return group in administer(f"ip -n {host.name} maddress show dev eth0")

    with ExitStack() as stack:
        members = [stack.enter_context(host.start(mckey(host))) for host in (sender, *others)]
        wait_until(lambda: all("joined" in each.output() for each in members), "the members")
        for host in others:
            host.keep_up()
            expect(has_joined(host), f"{host.name}'s interface is not in the group")
        sender.succeed(mckey(sender, "-s"))
        for member in members:
            expect_text(member.finish(), "data transfers complete")
    for host in others:
        expect(host.packets()["received"] == 10, f"{host.name} counts {host.packets()}")
    wait_until(lambda: not any(map(has_joined, others)), "the interfaces to leave the group")


def many_qps(network: Network) -> None:
    server, client = network.pair()
    perftest(server, client, "ib_write_bw -x 1 -t 8", 16384, 16, qps=500)
    perftest(server, client, "ib_read_bw -x 1 -t 8", 16384, 16, qps=500)
    perftest(server, client, "ib_send_bw -R -t 8", 16384, 16, qps=100)


def many_senders(network: Network) -> None:
    receiver, count = network.host(), 1000
    senders = {port: network.host() for port in range(PORT, PORT + 5)}
    line = perftest_line("ib_write_bw -x 1", BULK, count)
    with crossing(receiver, len(senders) * count * BULK), ExitStack() as stack:
        servers = [
            stack.enter_context(receiver.serve(receiver.verbs(f"{line} -p {port}"), port))
            for port in senders
        ]
        clients = [
            stack.enter_context(host.start(host.verbs(f"{line} -p {port} {receiver.address}")))
            for port, host in senders.items()
        ]
        for program in clients + servers:
            expect_row(program.finish(), BULK, count)


def unreliable_burst(network: Network) -> None:
    """Each burst is more than a socket holds, and any loss would leave its receiver waiting."""
    server, client = network.pair()
    # A system call for each packet makes the receiver the slower end.
    server.options += ["--capture", str(server.home / "slow.pcap")]
    line = f"ibv_uc_pingpong -g 1 -e -n 1 -s {32 * MIB}"
    converse(server, server.verbs(line), client, client.verbs(f"{line} {server.ipv4}"))
    perftest(server, client, "ib_send_bw -x 1 -c UD -r 16000 -t 8000", 1024, 16000)
    for host in (server, client):
        expect(host.counter("Udp", "RcvbufErrors") == 0, f"{host.name}'s socket overflowed")


def no_offloads(network: Network) -> None:
    server, client = network.pair()
    off = "tx off rx off sg off tso off gso off gro off tx-udp-segmentation off"
    for host in (server, client):
        administer(f"ethtool -K {host.name} {off}")
        with host.entered():
            administer(f"ethtool -K eth0 {off}")
    pingpong(server, client, "rc", BULK)
    perftest(server, client, "ib_read_bw -x 1", BULK, 200)
    # Had the kernel passed batches on whole, there would be far fewer.
    frames = server.counter("Ip", "InReceives")
    expect(frames >= 200 * BULK // 1024, f"only {frames} frames arrived")


def mtu(network: Network) -> None:
    for ethernet, roce in ((1500, 1024), (9000, 4096)):
        server, client = network.pair(ethernet)
        report = server.succeed(server.verbs("ibv_devinfo"))
        expect(re.search(rf"active_mtu:\s+{roce} ", report), f"for {ethernet}:\n{report}")
        pingpong(server, client, "ud", roce)
        pingpong(server, client, "rc", 3 * roce + 1, f"-m {roce}")
