"""Between hosts, a sender is its container's first process: the daemon dies when it exits."""

import json

from network import Host, Network, administer, crossing, wait_until
from sandbox import NOBODY, ROOT, expect, listening
from stage import PORT, PUPPET, TOOLS, Stage, becoming

SIZE = 8_000_000


def script(host: Host, *steps: list[object]) -> list[str]:
    """A command line for a puppet that takes these steps and exits."""
    host.options = ["--mode", "sdp", *host.options]
    return host.sdp(*PUPPET, *(json.dumps(step) for step in steps))


def loses_nothing(stage: Stage, closes: bool) -> None:
    reader, sender = Network(TOOLS / "softib", stage.directory).pair()
    # None in a native run.
    reader.softib = sender.softib = stage.softib
    # The slow link keeps the last bytes waiting when the sender's write returns.
    administer(f"tc qdisc add dev {reader.name} root tbf rate 100mbit burst 128k latency 400ms")

    reading = script(
        reader,
        ["listen", PORT, False, reader.ipv4],
        ["accept", "upload"],
        ["receive", "upload", SIZE],
        ["receive_end", "upload"],
    )
    steps: list[list[object]] = [["connect", "upload", PORT, 0, reader.ipv4]]
    steps.append(["send", "upload", SIZE])
    if closes:
        steps.append(["close", "upload"])
    container = ["unshare", "--pid", "--fork", "--mount-proc", *becoming(NOBODY), "env", "-i"]

    with reader.start(reading) as program, crossing(reader, SIZE):
        wait_until(lambda: listens(reader), "a listener")
        with sender.start([*container, *script(sender, *steps)], user=ROOT) as upload:
            upload.finish()
        program.finish()

    datagrams, segments = reader.counter("Udp", "InDatagrams"), reader.counter("Tcp", "InSegs")
    figures = f"the reader's host took {datagrams:,} datagrams and {segments:,} TCP segments"
    expect((datagrams > segments) == bool(stage.softib), f"{figures}: the wrong way")
    print(figures)


def listens(host: Host) -> bool:
    with host.entered():
        return listening(PORT)
