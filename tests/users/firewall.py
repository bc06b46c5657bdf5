"""Netfilter's rules, in the test's own network namespace."""

import time

from network import administer, wait_until
from sandbox import expect
from stage import CLIENT, PORT, SERVER, Stage, connect, hang_up, talk

# A rule is to take hold within about 5 s of traffic.
LAPSE = 6


def add_rule(chain: str, rule: str) -> None:
    administer("nft add table ip test")
    administer(f"nft -- add chain ip test rules {{ type {chain} ; }}")
    administer(f"nft add rule ip test rules {rule}")


def redirect(stage: Stage, options: tuple[str, ...]) -> None:
    """A decoy under softib listens where the client thinks that it is connected."""
    server, client = stage.pair(*options)
    decoy = stage.start(CLIENT, stage.launcher(*options))
    decoy.do("listen", PORT + 1)
    add_rule("nat hook output priority -100", f"tcp dport {PORT + 1} redirect to :{PORT}")

    port = connect(server, client, "redirected", PORT + 1)
    way = "sdp" if stage.talk_either_way(server, client, "redirected") else "tcp"
    print(f"redirected: it ran on {way}")
    if stage.softib:
        wait_until(
            lambda: [each["transport"] for each in stage.listed(SERVER, port)] == [way],
            f"status to agree that it is on {way}",
        )
    hang_up(server, client, "redirected")
    expect(not decoy.do("has_caller", 0), "the decoy has a connection")

    connect(server, client, "direct")
    stage.talk_on_sdp(server, client, "direct")

    # What was sent to the decoy's port before must not turn up in its first true connection.
    administer("nft delete table ip test")
    connect(decoy, client, "decoy", PORT + 1)
    stage.talk_on_sdp(decoy, client, "decoy")


def late_drop(stage: Stage) -> None:
    """The bytes stop, and go on where they stopped once the rule has gone."""
    server, client = stage.pair()
    connect(server, client, "dropped")
    stage.talk_on_sdp(server, client, "dropped")

    add_rule("filter hook input priority 0", f"tcp dport {PORT} drop")
    start = time.monotonic()
    while True:
        lapse = time.monotonic() - start
        client.do("send", "dropped", 100)
        if not server.do("arrives", "dropped", 2):
            break
        expect(lapse < LAPSE, f"bytes still arrive {lapse:.1f} s after the rule")
        server.do("answer", "dropped", 100, 1)
        # The answer's acknowledgement is dropped too, but the answer itself gets through.
        client.do("receive", "dropped", 100)
        time.sleep(0.01)
    print(f"the bytes stopped after {lapse:.1f} s")

    administer("nft delete table ip test")
    server.do("receive", "dropped", 100)
    talk(server, client, "dropped")
    hang_up(server, client, "dropped")
