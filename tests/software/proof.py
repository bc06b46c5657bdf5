"""What the tests share: a host with default options, and proof that its device carried the data."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from network import Host, Network, administer
from sandbox import expect


class Report(NamedTuple):
    version: str
    what_ran: str


def debian_version(package: str) -> str:
    version = administer(f"dpkg-query --show --showformat=${{Version}} {package}")
    return re.sub(r"^\d+:|-[^-]*$", "", version)


def lone_host(network: Network) -> Host:
    host = network.host()
    host.options = []
    host.succeed(host.command("up"))
    return host


def device_bytes(host: Host) -> int:
    ports = json.loads(host.succeed(host.command("stat", "--json")))["ports"]
    return sum(port["sent_bytes"] for port in ports)


@contextmanager
def through_device(host: Host, payload: int) -> Iterator[None]:
    before = device_bytes(host)
    yield
    carried = device_bytes(host) - before
    expect(0 < payload <= carried, f"the device carried {carried:,} bytes of {payload:,}")
