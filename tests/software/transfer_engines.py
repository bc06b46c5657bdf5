"""Mooncake's transfer engine and NIXL, as their wheels on PyPI have them."""

from importlib.metadata import distributions
from pathlib import Path

from machines import WHEELS
from network import Host, Network, crossing, expect_text
from proof import Report, expect_no_errors, lone_host, roce_pair, through_device
from sandbox import PYTHON
from transfer import SIZE

RAN = f"A WRITE and a READ of {SIZE >> 20} MiB, verified, on 1 host and on 2 over RoCE"


def transfer(engine: str, target: Host, initiator: Host, payload: int) -> None:
    script = target.write("transfer.py", (Path(__file__).parent / "transfer.py").read_bytes())
    line = f"env PYTHONPATH={WHEELS} {PYTHON} {script} {engine} {target.home}"
    with (
        through_device(initiator, payload, target),
        target.start(target.verbs(f"{line} target {target.ipv4}")) as serving,
    ):
        output = initiator.succeed(initiator.verbs(f"{line} initiator {initiator.ipv4}"))
        output += serving.finish()
    expect_text(output, "the target has the right bytes", "the initiator has the right bytes")
    expect_no_errors(output)


def everywhere(network: Network, engine: str, wheel: str, within_host: int) -> Report:
    host = lone_host(network)
    transfer(engine, host, host, within_host)
    target, initiator = roce_pair(network)
    with crossing(initiator, 2 * SIZE):
        transfer(engine, target, initiator, 2 * SIZE)
    return Report(next(iter(distributions(name=wheel, path=[str(WHEELS)]))).version, RAN)


def mooncake(network: Network) -> Report:
    return everywhere(network, "mooncake", "mooncake-transfer-engine-non-cuda", 2 * SIZE)


def nixl(network: Network) -> Report:
    # Within a host, UCX gives about half of each transfer to its own cross-memory transport.
    return everywhere(network, "nixl", "nixl", SIZE // 2)
