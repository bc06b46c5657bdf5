"""Daemons that die or stop. Without softib there are none, and the same calls are made."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from network import wait_until
from sandbox import expect
from stage import CLIENT, SERVER, Actor, Stage, connect, hang_up, talk

# Far more than a call takes, and less than one that waits for the daemon's time-out of 5 s.
BLOCKED = 3


def signal_daemons(stage: Stage, number: signal.Signals) -> list[int]:
    pids = [stage.status(user)["daemon_pid"] for user in (SERVER, CLIENT) if stage.softib]
    for pid in pids:
        os.kill(pid, number)
    return pids


def restarted(stage: Stage) -> None:
    server, client = stage.pair()
    connect(server, client, "before")
    stage.talk_on_sdp(server, client, "before")
    pids = signal_daemons(stage, signal.SIGKILL)
    wait_until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids), "them to die")
    talk(server, client, "before")
    if stage.softib:
        for user in (SERVER, CLIENT):
            stage.softib_says(user, "up")

    def attached() -> bool:
        port = connect(server, client, "probe")
        moved = stage.talk_either_way(server, client, "probe")
        known = not stage.softib or (
            moved and all(stage.listed(user, port) for user in (SERVER, CLIENT))
        )
        hang_up(server, client, "probe")
        return known

    wait_until(attached, "a connection on SDP that both new daemons know")
    connect(server, client, "after")
    stage.talk_on_sdp(server, client, "after")
    talk(server, client, "before")
    hang_up(server, client, "before")


@contextmanager
def unblocked(what: str) -> Iterator[None]:
    start = time.monotonic()
    yield
    taken = time.monotonic() - start
    expect(taken < BLOCKED, f"{what} was held up for {taken:.1f} s")


def is_asleep(pid: int) -> bool:
    return "State:\tS" in Path(f"/proc/{pid}/status").read_text()


def resume(pids: list[int]) -> None:
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    wait_until(lambda: all(is_asleep(pid) for pid in pids), "the daemons to catch up")


def stopped(stage: Stage) -> None:
    server, client = stage.pair()
    connect(server, client, "before")
    stage.talk_on_sdp(server, client, "before")
    pids = signal_daemons(stage, signal.SIGSTOP)
    with unblocked("an old connection"):
        stage.talk_on_sdp(server, client, "before")
    # Enough to fill any socket on which the daemons are told of them.
    for number in range(300):
        with unblocked(f"new connection {number}"):
            connect(server, client, "meanwhile")
            talk(server, client, "meanwhile", 20)
            hang_up(server, client, "meanwhile")
    with unblocked("a close with bytes unread"):
        client.do("send", "before", 1000)
        client.do("close", "before")
        server.do("receive", "before", 1000)
        server.do("receive_end", "before")

    resume(pids)
    connect(server, client, "after")
    stage.talk_on_sdp(server, client, "after")


def idle_crowd(stage: Stage, server: Actor, programs: int, each: int) -> dict[str, Actor]:
    """Clients, by the names of their connections. Those are on SDP, and lent to no daemon."""
    clients = {}
    for program in range(programs):
        client = stage.start(CLIENT, stage.launcher())
        for number in range(each):
            name = f"{program}.{number}"
            connect(server, client, name)
            talk(server, client, name, 20)
            clients[name] = client
    time.sleep(1.5)
    return clients


def limit_descriptors(stage: Stage, pid: int, count: int) -> None:
    stage.run(["prlimit", f"--pid={pid}", f"--nofile={count}"], CLIENT)


def short_of_descriptors(stage: Stage) -> None:
    """The daemon finds more loans waiting than it has room for. Then the senders are killed."""
    server, _ = stage.pair()
    clients = idle_crowd(stage, server, programs=5, each=30)
    pids = signal_daemons(stage, signal.SIGSTOP)
    for name, client in clients.items():
        client.do("send", name, 3000)
    for pid in pids[1:]:
        limit_descriptors(stage, pid, 100)
    resume(pids)
    for client in set(clients.values()):
        os.kill(client.do("pid"), signal.SIGKILL)
    for name in clients:
        server.do("receive_through_child", name, 3000)


def leaves_room_for_passing(stage: Stage) -> None:
    """The kernel counts loans that are under way against the program's own limit."""
    server, _ = stage.pair()
    clients = idle_crowd(stage, server, programs=2, each=100)
    pids = signal_daemons(stage, signal.SIGSTOP)
    for name, client in clients.items():
        client.do("send", name, 3000)
    passer = clients["0.0"]
    limit_descriptors(stage, passer.do("pid"), 150)
    passer.do("pass_a_descriptor")
    resume(pids)
    for name in clients:
        server.do("receive", name, 3000)
