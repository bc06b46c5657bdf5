"""RC on a link that loses, doubles, reorders and damages packets, or is cut."""

from collections.abc import Iterator
from contextlib import contextmanager

from captures import decode, keep_capturing
from endpoint import MESSAGE, Endpoint, connected, stream
from network import MIB, Network, administer, crossing, expect_text, wait_until
from sandbox import expect

FAULTS = "drop=5%,dup=1%,reorder=1%,corrupt=1%"
INJECTED = {"drops": 0.05, "duplicates": 0.01, "reorders": 0.01, "corruptions": 0.01}
PSNS = 1 << 24


@contextmanager
def under_faults(network: Network, payload: int) -> Iterator[tuple[Endpoint, Endpoint]]:
    """A requester and a responder. Afterwards, checks that both hosts' packets came to harm."""
    hosts = network.pair(9000)
    for seed, host in enumerate(hosts, 1):
        host.options += ["--faults", f"{FAULTS},seed={seed}"]
    with connected(*hosts) as ends, crossing(hosts[0], payload):
        yield ends
        for host in hosts:
            packets = host.packets()
            for fault, rate in INJECTED.items():
                count, due = packets[f"injected_{fault}"], packets["sent"] * rate
                expect(due / 3 < count < due * 3, f"{host.name} has {count} {fault}: {packets}")
            expect(packets["bad_icrc"], f"{host.name} noticed no damage: {packets}")
            print(f"{host.name} sent {packets['sent']:,} packets, {packets['repeated']:,} again")


def stream_under_faults(network: Network) -> None:
    payload = 1024 * MIB
    with under_faults(network, payload) as (sender, receiver):
        stream(sender, receiver, payload // MESSAGE)


def reads_under_faults(network: Network) -> None:
    payload = 128 * MIB
    with under_faults(network, payload) as (reader, owner):
        owner.ask("fill")
        expect(reader.ask("read", payload // MESSAGE) * MESSAGE == payload, "READs are missing")


def atomics_under_faults(network: Network) -> None:
    count = 10_000
    with under_faults(network, 8 * count) as (adder, owner):
        # It checks that the nth returns n.
        adder.ask("add", count)
        total = owner.ask("first-word")
        expect(total == count, f"{count} fetch-adds of 1 made {total}")


def psn_wrap(network: Network) -> None:
    first, second = network.pair()
    file = keep_capturing(first, "--link", "roce")
    # Each kind of request starts a few packets short of the end.
    with crossing(first, 16 * MESSAGE):
        with connected(first, second, PSNS - 5) as (sender, receiver):
            stream(sender, receiver, 8)
        with connected(first, second, PSNS - 5) as (reader, owner):
            owner.ask("fill")
            reader.ask("read", 8)
        with connected(first, second, PSNS - 5) as (adder, owner):
            adder.ask("add", 10)
            expect(owner.ask("first-word") == 10, "the fetch-adds did not execute once each")
    packets = {(packet.opcode, packet.psn) for packet in decode(file)}
    for name, opcode in (("SEND", 0x01), ("READ response", 0x0E), ("fetch-add", 0x14)):
        expect({(opcode, PSNS - 1), (opcode, 0)} <= packets, f"no {name} crossed the wrap")


def cut_link(network: Network) -> None:
    first, second = network.pair()
    timeout, retries = 15, 3
    due = 4.096 * 2**timeout * (retries + 1)
    with connected(first, second, timeout=timeout, retries=retries) as (sender, receiver):
        with crossing(first, 4 * MESSAGE):
            stream(sender, receiver, 4)
        administer(f"ip link set {second.name} nomaster")
        waited = sender.ask("give-up")
        # InfiniBand lets each timeout run to four times its setting.
        expect(due <= waited <= 4 * due, f"it gave up after {waited} µs, and {due:.0f} were due")
        wait_until(sender.program.output, "an explanation")
        expect_text(sender.program.output(), "retries exhausted", second.address, "did not answer")
