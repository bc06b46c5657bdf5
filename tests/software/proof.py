"""What the tests share: a host with default options, and proof that its device carried the data."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from network import Host, Network, administer
from sandbox import expect, tail

# Debian 13's UCX checks parameters, and so refuses a strong fence on any device but mlx5, without
# asking the device. Other builds send the READ, and their tests allow no error at all.
REFUSED_FENCE = ("flush(remote) is not supported", "error during flush: Unsupported operation")


class Report(NamedTuple):
    version: str
    what_ran: str


def debian_version(package: str) -> str:
    version = administer(f"dpkg-query --show --showformat=${{Version}} {package}")
    return re.sub(r"^\d+:|.*\+really|(\+ds)?-[^-]*$", "", version)


def lone_host(network: Network) -> Host:
    host = network.host()
    host.options = []
    host.succeed(host.command("up"))
    return host


def roce_pair(network: Network) -> tuple[Host, Host]:
    pair = network.pair()
    for host in pair:
        host.keep_up()
    return pair


def expect_no_errors(output: str, but: tuple[str, ...] = ()) -> None:
    """Looks for the errors after which UCX and glog go on."""
    errors = re.findall(r"^.*UCX +ERROR.*|^E\d{4} .*", output, re.MULTILINE)
    unexpected = [error for error in errors if not error.endswith(but)]
    expect(not unexpected, tail("\n".join(unexpected)))


def device_bytes(host: Host) -> int:
    ports = json.loads(host.succeed(host.command("stat", "--json")))["ports"]
    return sum(port["sent_bytes"] for port in ports)


@contextmanager
def through_device(host: Host, payload: int, peer: Host | None = None) -> Iterator[None]:
    """Checks that the devices of a host and its peer send at least `payload` bytes meanwhile."""
    hosts = {host, peer or host}
    before = sum(map(device_bytes, hosts))
    yield
    carried = sum(map(device_bytes, hosts)) - before
    expect(0 < payload <= carried, f"the device carried {carried:,} bytes of {payload:,}")
