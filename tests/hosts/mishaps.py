"""SDP between hosts, when a link is slow or cut, a daemon dies, or a connection is not wanted."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from network import MIB, PORT, Host, Network, Program, administer, converse, expect_text, wait_until
from sandbox import PYTHON, expect
from scenes import BULK
from streams import beside_tcp, launched


def scene(host: Host, name: str, server: Host, port: int = PORT) -> list[str]:
    script = str(host.binary.with_name("scenes.py"))
    return launched(host, [PYTHON, script, name, server.address, str(port)])


@contextmanager
def ready(client: Host, name: str, server: Host) -> Iterator[Program]:
    """A client that has connected, and waits for its cue."""
    with client.start(scene(client, name, server), subprocess.PIPE) as program:
        wait_until(lambda: "ready" in program.output(), "the client")
        yield program


def cue(program: Program) -> None:
    assert program.process.stdin
    program.process.stdin.close()


def daemon_of(host: Host) -> Path:
    return Path("/proc", str(host.status()["daemon_pid"]))


def wait_until_asleep(host: Host) -> None:
    statistics = daemon_of(host) / "schedstat"

    def is_asleep() -> bool:
        before = statistics.read_text()
        time.sleep(1)
        return statistics.read_text() == before

    wait_until(is_asleep, "the daemon to sleep")


def crowd(network: Network) -> None:
    server, client = network.pair()
    with server.serve(scene(server, "echo", server)):
        client.succeed(scene(client, "crowd", server))
        wait_until(lambda: len(server.status()["sdp_sockets"]) == 1, "the connections to go")
        wait_until_asleep(server)


def full_backlog(network: Network) -> None:
    """The SYNs come in waves, of which the kernel answers more than it can keep."""
    server, client = network.pair()
    with server.serve(scene(server, "short-backlog", server)):
        for host in (client, server):
            host.succeed(scene(host, "queue", server))
    expect(server.counter("Tcp", "RetransSegs"), "the backlog never overflowed")


def slow_link(network: Network) -> None:
    """The writer's FIN arrives 18 s before its last byte."""
    server, client = network.pair()
    administer(f"tc qdisc add dev {server.name} root tbf rate 1400kbit burst 16k limit 2mb")
    serving, calling = scene(server, "sink", server), scene(client, "pour", server)
    expect_text(converse(server, serving, client, calling)[0], f"read {BULK}")


def early_fin(network: Network) -> None:
    """A non-blocking reader gets the bytes behind the FIN as they come, and does not spin."""
    server, client = network.pair()
    administer(f"tc qdisc add dev {server.name} root tbf rate 16mbit burst 16k limit 2mb")
    for call in ("poll", "epoll"):
        serving, calling = scene(server, f"sink-in-{call}", server), scene(client, "pour", server)
        expect_text(converse(server, serving, client, calling)[0], f"read {BULK} in parts")


def cut_link(network: Network) -> None:
    """The connection fails while its program is busy elsewhere."""
    server, client = network.pair()
    with server.serve(scene(server, "echo", server)), ready(client, "read-late", server) as program:
        administer(f"ip link set {server.name} nomaster")
        cue(program)
        program.finish()


def closed_unread(network: Network) -> None:
    server, client = network.pair()
    with server.serve(scene(server, "ignore", server)):
        with ready(client, "read-soon", server) as program:
            cue(program)
            program.finish()


def dead_daemon(network: Network) -> None:
    """It dies with a request in its hands, which the peer never learns of."""
    server = network.host()
    with server.serve(scene(server, "echo", server)):
        for call in ("read", "poll", "epoll"):
            client = network.host()
            with ready(client, f"await-in-{call}", server) as program:
                daemon = int(daemon_of(client).name)
                os.kill(daemon, signal.SIGSTOP)
                cue(program)
                wait_until(lambda: "sent" in program.output(), "the request")
                time.sleep(0.2)
                os.kill(daemon, signal.SIGKILL)
                program.finish()


def dead_host(network: Network) -> None:
    """Its FINs come, and nothing else. The server goes on meanwhile."""
    (server, client), other = network.pair(), network.host()
    with server.serve(scene(server, "echo", server)):
        with ready(client, "hold", server):
            os.kill(int(daemon_of(client).name), signal.SIGKILL)
        start = time.monotonic()
        other.succeed(scene(other, "greet", server))
        expect(time.monotonic() - start < 3.5, "the server waited for the dead")
        wait_until(lambda: len(server.status()["sdp_sockets"]) == 1, "the connections to go")


def down_with_bytes_unsent(network: Network) -> None:
    server, client = network.pair()
    administer(f"tc qdisc add dev {server.name} root tbf rate 32mbit burst 16k limit 2mb")
    with server.serve(scene(server, "sink", server)) as program:
        client.succeed(scene(client, "pour", server))
        client.succeed(client.command("down"))
        expect_text(program.finish(), f"read {BULK}")


def down_while_connected(network: Network) -> None:
    """The connections are idle and their sockets stay open, so only a DREQ can end them."""
    server, client = network.pair()
    with server.serve(scene(server, "echo", server)), ready(client, "hold", server):
        client.succeed(client.command("down"))
        wait_until(lambda: len(server.status()["sdp_sockets"]) == 1, "the connections to go")


def restart(network: Network) -> None:
    """Each host in turn comes back with QP numbers that the other still knows."""
    for victim in (0, 1):
        server, client = hosts = network.pair()
        with ExitStack() as stack:
            stack.enter_context(server.serve(scene(server, "echo", server)))
            stack.enter_context(ready(client, "hold", server))
            os.kill(int(daemon_of(hosts[victim]).name), signal.SIGKILL)
            stack.enter_context(server.serve(scene(server, "echo", server, PORT + 1), PORT + 1))
            client.succeed(scene(client, "greet", server, PORT + 1))


def never_accepted(network: Network) -> None:
    """The listener goes after its client's host has. Nothing is left to keep the daemon."""
    server, client = network.pair()
    with server.serve(scene(server, "never-accept", server)), ready(client, "read-soon", server):
        daemon = daemon_of(server)
        administer(f"ip link set {client.name} nomaster")
    wait_until(lambda: not daemon.exists(), "the daemon to leave")


def link_memory(host: Host) -> int:
    total = 0
    for file in (daemon_of(host) / "map_files").iterdir():
        with suppress(FileNotFoundError):
            if "softib-sdp" in file.readlink().name:
                total += file.stat().st_blocks * 512
    return total


def idle_memory(network: Network) -> None:
    server, client = network.pair()
    with server.serve(scene(server, "echo", server)), ready(client, "rest", server):
        wait_until(lambda: 0 < link_memory(client) < MIB, "the pages to be given back")


def second_attempt(network: Network) -> None:
    """A socket that was refused is still in mode sdp."""
    server, client = network.pair()
    with server.serve(scene(server, "never-accept", server, PORT + 1), PORT + 1):
        with beside_tcp((server, client), 2 * BULK):
            with client.start(scene(client, "retry", server)) as program:
                wait_until(lambda: "refused" in program.output(), "a refusal")
                with server.start(scene(server, "echo", server)):
                    program.finish()


def listener_without_address(network: Network) -> None:
    """The Hello arrives at another node of its fabric."""
    server, client = network.pair()
    with server.serve(scene(server, "never-accept", server, PORT + 1), PORT + 1):
        server.options = []
        with server.serve(scene(server, "echo", server)):
            client.succeed(scene(client, "greet", server))


def second_address(network: Network) -> None:
    """TCP would come from the host's first address, and the Hello from the node's."""
    server, client = network.pair()
    with server.serve(scene(server, "echo", server)):
        client.succeed(scene(client, "from-any-address", server))
        administer(f"ip -n {client.name} address add 192.0.2.100/24 dev eth0")
        client.options = ["--link", "roce", "--addr", "192.0.2.100"]
        client.succeed(scene(client, "greet", server))
        client.refuse(scene(client, "from-any-address", server), "bind it to 192.0.2.100")
