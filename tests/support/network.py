"""Hosts on a bridge, all inside one test's namespaces."""

import ctypes
import json
import os
import pwd
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandbox import NOBODY, TIMEOUT, Sandbox, expect, listening, tail

MIB = 1 << 20
PORT = 18515
ROCE_PORT = 4791


def administer(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True, timeout=TIMEOUT)
    expect(done.returncode == 0, f"{command}: {done.stderr}")
    return done.stdout


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        expect(time.monotonic() < deadline, f"gave up waiting for {what}")
        time.sleep(0.01)


def expect_text(output: str, *phrases: str) -> None:
    for phrase in phrases:
        expect(phrase in output, f"{phrase!r} is not in:\n{tail(output)}")


def join(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0) != 0:
        raise OSError(ctypes.get_errno(), f"setns: {os.strerror(ctypes.get_errno())}")


@dataclass(frozen=True)
class Program:
    process: "subprocess.Popen[bytes]"
    log: Path

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def finish(self) -> str:
        expect(self.process.wait(TIMEOUT) == 0, f"exit status {self.process.returncode}")
        return self.output()


class Host(Sandbox):
    """A network namespace and a fabric. `options` are those of `softib run` and `softib sdp`."""

    def __init__(self, softib: Path, directory: Path, ipv4: str, address: str, mtu: int) -> None:
        directory.mkdir()
        super().__init__(softib, directory)
        self.binary, self.name, self.address, self.mtu = softib, directory.name, address, mtu
        # Debian's pingpongs and perftest meet over TCP on IPv4, whatever their GIDs.
        self.ipv4 = ipv4
        self.options = ["--link", "roce", "--addr", address]

    @contextmanager
    def entered(self) -> Iterator[None]:
        with open("/proc/self/ns/net") as outside, open(f"/run/netns/{self.name}") as inside:
            join(inside.fileno())
            try:
                yield
            finally:
                join(outside.fileno())

    def command(self, subcommand: str, *arguments: str) -> list[str]:
        return [str(self.binary), subcommand, "--fabric", self.fabric, *arguments]

    def verbs(self, line: str) -> list[str]:
        return self.command("run", *self.options, "--", *line.split())

    @contextmanager
    def start(
        self, command: list[str], stdin: int | None = None, user: pwd.struct_passwd = NOBODY
    ) -> Iterator[Program]:
        with ExitStack() as stack:
            with self.entered():
                started = stack.enter_context(self._started(command, user, stdin))
            yield Program(*started)

    def succeed(self, command: list[str]) -> str:
        with self.start(command) as program:
            return program.finish()

    def refuse(self, command: list[str], *phrases: str) -> None:
        with self.start(command) as program:
            expect(program.process.wait(TIMEOUT) > 0, f"exit status {program.process.returncode}")
            expect_text(program.output(), *phrases)

    def keep_up(self, *options: str) -> None:
        """Makes the fabric, and so its counters, outlast the programs."""
        self.succeed(self.command("up", "--link", "roce", *options))

    def status(self) -> Any:
        return json.loads(self.succeed(self.command("status", "--json")))

    def packets(self) -> dict[str, int]:
        return dict(self.status()["packets"])

    def listens(self, port: int) -> bool:
        with self.entered():
            if listening(port):
                return True
        # There is no such field until the program has started its fabric.
        return any(each["port"] == port for each in self.status().get("listeners", []))

    @contextmanager
    def serve(self, command: list[str], port: int = PORT) -> Iterator[Program]:
        with self.start(command) as server:
            wait_until(
                lambda: server.process.poll() is not None or self.listens(port), "a listener"
            )
            expect(server.process.poll() is None, f"exit status {server.process.returncode}")
            yield server

    def traffic(self) -> int:
        """The bytes that the veth has carried, either way."""
        with self.entered():
            counters = Path("/proc/net/dev").read_text().partition("eth0:")[2].split()
        return int(counters[0]) + int(counters[8])

    def counter(self, protocol: str, name: str) -> int:
        """One of the kernel's, for this host."""
        with self.entered():
            lines = Path("/proc/net/snmp").read_text().splitlines()
        names, values = (line.split() for line in lines if line.startswith(f"{protocol}:"))
        return int(values[names.index(name)])


class Network:
    """The bridge is in the test's own namespace, which has no other interface but lo."""

    kind: type[Host] = Host

    def __init__(self, softib: Path, directory: Path) -> None:
        self.softib, self.directory, self.count = softib, directory, 0
        # The names of namespaces are files here, and must go when the test does.
        administer("mount -t tmpfs names /run")
        administer("ip link add bridge0 up type bridge mcast_snooping 0")

    def host(self, mtu: int = 1500, ipv6: bool = False) -> Host:
        self.count += 1
        name = f"host{self.count}"
        ipv4 = f"192.0.2.{self.count}"
        address = f"2001:db8::{self.count}" if ipv6 else ipv4
        administer(f"ip netns add {name}")
        administer(f"ip link add {name} mtu {mtu} type veth peer eth0 mtu {mtu} netns {name}")
        administer(f"ip link set {name} master bridge0 up")
        administer(f"ip -n {name} address add {ipv4}/24 dev eth0")
        if ipv6:
            administer(f"ip -n {name} address add {address}/64 dev eth0 nodad")
        for interface in ("lo", "eth0"):
            administer(f"ip -n {name} link set {interface} up")
        wait_until(lambda: "forwarding" in administer(f"bridge link show dev {name}"), "the bridge")
        return self.kind(self.softib, self.directory / name, ipv4, address, mtu)

    def pair(self, mtu: int = 1500, ipv6: bool = False) -> tuple[Host, Host]:
        return self.host(mtu, ipv6), self.host(mtu, ipv6)


@contextmanager
def crossing(host: Host, payload: int) -> Iterator[None]:
    """Checks that at least `payload` bytes cross the host's veth meanwhile."""
    before = host.traffic()
    yield
    carried = host.traffic() - before
    expect(0 < payload <= carried, f"{host.name}'s veth carried {carried:,} bytes of {payload:,}")


def converse(
    server: Host, serving: list[str], client: Host, calling: list[str], port: int = PORT
) -> tuple[str, str]:
    """The outputs of a server and its client, which must both succeed."""
    with server.serve(serving, port) as program:
        output = client.succeed(calling)
        return program.finish(), output
