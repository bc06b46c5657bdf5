"""With --eager a client writes before it knows who will accept."""

import os
import signal

from network import administer, wait_until
from sandbox import expect
from stage import CLIENT, PAYLOAD, PORT, Actor, Stage, talk

SOURCE = 20000


def count_listeners() -> int:
    return len(administer("ss --no-header --listening --tcp").splitlines())


def kill_listener(actor: Actor) -> None:
    before = count_listeners()
    os.kill(actor.do("pid"), signal.SIGKILL)
    wait_until(lambda: count_listeners() < before, "the listener to close")


def restart(stage: Stage) -> None:
    """A server dies with a client in its backlog. Its successor is called from the same port."""
    eager = stage.launcher("--eager")
    client, plain = stage.start(CLIENT, eager), stage.start(CLIENT, [])
    for turn, options in enumerate((["--mode", "tcp"], ["--eager"], ["--mode", "sdp"])):
        port, source = PORT + turn, SOURCE + turn
        first, second = stage.start(CLIENT, eager), stage.start(CLIENT, stage.launcher(*options))
        first.do("listen", port)
        client.do("connect", "old", port, source)
        client.do("send", "old", 100)
        kill_listener(first)
        client.do("reset", "old")

        second.do("listen", port)
        with stage.on_tcp(" ".join(options), PAYLOAD):
            plain.do("connect", "new", port, source)
            second.do("accept", "new")
            talk(second, plain, "new")
        plain.do("close", "new")
        second.do("receive_end", "new")


def call(client: Actor, siblings: list[Actor], name: str, source: int) -> Actor:
    """Gives the sibling that the kernel chose, which has read the client's early request."""
    client.do("connect", name, PORT, source)
    client.do("send", name, 100)
    wait_until(lambda: any(each.do("has_caller", 0) for each in siblings), "a connection")
    chosen = next(each for each in siblings if each.do("has_caller", 0))
    chosen.do("accept", name)
    chosen.do("receive", name, 100)
    return chosen


def plain_sibling(stage: Stage) -> None:
    """Of two listeners with SO_REUSEPORT, only one is under softib."""
    eager = stage.launcher("--eager")
    ours, plain = siblings = [stage.start(CLIENT, eager), stage.start(CLIENT, [])]
    client, plain_client = stage.start(CLIENT, eager), stage.start(CLIENT, [])
    for sibling in siblings:
        sibling.do("listen", PORT, True)

    sources: dict[Actor, list[int]] = {ours: [], plain: []}
    for source in range(SOURCE, SOURCE + 60):
        name = f"from {source}"
        chosen = call(client, siblings, name, source)
        if chosen is ours:
            stage.talk_on_sdp(ours, client, name)
        else:
            with stage.on_tcp(name, PAYLOAD):
                talk(plain, client, name)
        client.do("reset", name)
        sources[chosen].append(source)
        if all(sources.values()):
            break
    expect(all(sources.values()), "the kernel always chose the same sibling")

    # Nothing that was meant for the plain sibling may be kept for the one that is left.
    kill_listener(plain)
    for source in sources[plain]:
        call(plain_client, [ours], "later", source)
        plain_client.do("close", "later")
        ours.do("receive_end", "later")
