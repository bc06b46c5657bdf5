"""A third user, who has only what /proc/net/unix and sock_diag tell everybody.

The test's network namespace is its own, so every name there belongs to the programs under test.
"""

import re
from pathlib import Path

from sandbox import expect
from stage import PORT, STRANGER, Actor, Stage, connect, hang_up, talk

Names = set[tuple[bytes, int]]
NOTATIONS = ("d", "016x", "08x", "x")


def abstract_names() -> Names:
    """Each with its socket's type. The table shows a zero byte as @."""
    table = Path("/proc/net/unix").read_bytes()
    rows = re.findall(rb"^\w+: \w+ \w+ \w+ (\w+) \w+ +\d+ @(.*)$", table, re.MULTILINE)
    return {(name.replace(b"@", b"\0"), int(kind, 16)) for kind, name in rows}


def encoded(names: Names) -> list[tuple[str, int]]:
    return [(name.hex(), kind) for name, kind in sorted(names)]


def identities(server: Actor, client: Actor, name: str) -> list[int]:
    return [*server.do("identity", name), *client.do("identity", name)]


def predict(names: Names, old: list[int], new: list[int]) -> Names:
    """The names that a connection would have, if they are made of its sockets' numbers."""
    guesses = set(names)
    for notation in NOTATIONS:
        swaps = {
            format(before, notation).encode(): format(after, notation).encode()
            for before, after in zip(old, new, strict=True)
        }
        for name, kind in names:
            words = re.split(rb"([^0-9a-zA-Z])", name)
            guesses.add((b"".join(swaps.get(word, word) for word in words), kind))
    return guesses


def make_one_end_wait(server: Actor, client: Actor, name: str) -> None:
    """Only the server is busy enough to want SDP, so its offer stays open."""
    client.do("send", name, 40)
    server.do("receive", name, 1, 40)


def expect_no_loot(stranger: Actor) -> None:
    loot = stranger.do("loot")
    expect(not loot, f"the stranger was sent {loot}")


def expect_others_to_move(stage: Stage, server: Actor, client: Actor) -> None:
    """A connection that the stranger has met may stay on TCP. One to a new port must not."""
    server.do("listen", PORT + 1)
    connect(server, client, "spared", PORT + 1)
    stage.talk_on_sdp(server, client, "spared")


def binds_first(stage: Stage, options: tuple[str, ...]) -> None:
    """The stranger watches one pair of programs, and takes the names before their successors."""
    server, client = stage.pair(*options)
    stranger = stage.start(STRANGER, [])
    connect(server, client, "watched")
    old = identities(server, client, "watched")
    make_one_end_wait(server, client, "watched")
    seen = abstract_names()
    stage.talk_on_sdp(server, client, "watched")
    seen |= abstract_names()
    hang_up(server, client, "watched")
    server.leave()
    client.leave()

    taken = stranger.do("occupy", encoded(seen))
    server, client = stage.pair(*options)
    connect(server, client, "squatted")
    guesses = predict(seen, old, identities(server, client, "squatted"))
    guessed = stranger.do("occupy", encoded(guesses))
    expect(taken + guessed or not stage.softib, f"the stranger could bind none of {guesses}")
    make_one_end_wait(server, client, "squatted")
    moved = stage.talk_either_way(server, client, "squatted")
    print(f"squatted: {taken} old names and {guessed} new; it ran on {'SDP' if moved else 'TCP'}")
    expect_no_loot(stranger)
    hang_up(server, client, "squatted")

    expect_others_to_move(stage, server, client)
    expect_no_loot(stranger)


def pesters(stage: Stage, options: tuple[str, ...]) -> None:
    """While an offer is open, during the move, with bytes unread, and in a hand-over."""
    server, client = stage.pair(*options)
    stranger = stage.start(STRANGER, [])
    reached = stranger.do("pester", encoded(abstract_names()), 0)
    connect(server, client, "pestered")
    make_one_end_wait(server, client, "pestered")
    for seed in range(1, 6):
        stranger.begin("pester", encoded(abstract_names()), seed)
        talk(server, client, "pestered", 10)
        reached += stranger.finish()
    moved = stage.talk_either_way(server, client, "pestered")
    print(f"pestered: {reached} calls got through, and it ran on {'SDP' if moved else 'TCP'}")
    expect(reached or not stage.softib, "the stranger found no name to call")

    client.do("send", "pestered", 2000)
    stranger.do("pester", encoded(abstract_names()), 6)
    server.do("receive", "pestered", 1000)
    server.do("receive_through_child", "pestered", 1000)
    hang_up(server, client, "pestered")
    expect_no_loot(stranger)

    expect_others_to_move(stage, server, client)
    expect_no_loot(stranger)
