"""Daemons that die or stop. Without softib there are none, and the same calls are made."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from network import wait_until
from sandbox import expect
from stage import CLIENT, SERVER, Stage, connect, hang_up, talk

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

    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    wait_until(lambda: all(is_asleep(pid) for pid in pids), "the daemons to catch up")
    connect(server, client, "after")
    stage.talk_on_sdp(server, client, "after")
