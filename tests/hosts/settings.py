"""What softib refuses to start with, and what a program inherits."""

import socket

from captures import capture, decode
from endpoint import endpoint
from network import ROCE_PORT, Network, expect_text
from sandbox import expect
from stock import pingpong

WRONG_FAULTS = {
    "drop": "is not NAME=VALUE",
    "drop=5": 'drop: "5" is not a rate',
    "dup=101%": 'dup: "101%" is not a rate',
    "corrupt=-1%": 'corrupt: "-1%" is not a rate',
    "lose=1%": '"lose" is not a fault',
    "delay=200": 'delay: "200" is not a time',
    "seed=x": 'seed: "x" is not a whole number',
    "drop=1%,drop=2%": "drop: it is given twice",
    ",": "names no fault",
}


def busy_port(network: Network) -> None:
    host = network.host()
    command = host.verbs("ibv_devinfo")
    with host.entered():
        holder = socket.socket(type=socket.SOCK_DGRAM)
    with holder:
        holder.bind((host.address, ROCE_PORT))
        cause = f"UDP port {ROCE_PORT} of {host.address} is in use"
        host.refuse(command, cause, "softib down", "rmmod rdma_rxe", "another --addr")
    expect_text(host.succeed(command), "PORT_ACTIVE")


def wrong_faults(network: Network) -> None:
    host = network.host()
    touch = ["--", "touch", "ran"]
    for spec, cause in WRONG_FAULTS.items():
        host.refuse(host.command("run", "--faults", spec, *touch), "--faults", cause)
        host.refuse(["env", f"SOFTIB_FAULTS={spec}", *host.command("run", *touch)], cause)
    expect(not (host.home / "ran").exists(), "the program ran all the same")
    right = "drop=1%,dup=0.1%,reorder=1%,corrupt=0.1%,delay=200us,seed=7"
    host.succeed(host.command("run", "--faults", right, *touch))
    expect((host.home / "ran").exists(), "the program did not run")


def inheritance(network: Network) -> None:
    host, other = network.pair()
    plain, file = list(host.options), capture(host)
    host.options += ["--faults", "dup=50%"]
    with endpoint(host):
        host.options = plain
        pingpong(host, host, "rc", 64)
        status = host.status()
        expect(status["capture"] == str(file), f"the capture is {status['capture']}")
        expect(status["packets"]["injected_duplicates"] > 100, f"unharmed: {status['packets']}")
        expect(len(decode(file)) >= 400, "the later programs' packets are not in the capture")

        size = file.stat().st_size
        for option, value in (("--faults", "dup=1%"), ("--capture", "other"), ("--link", "ib")):
            contradiction = host.command("run", option, value, "--", "true")
            host.refuse(contradiction, f"in use with {option}", "use another --fabric")
        host.succeed(host.command("run", "--faults=dup=50%", f"--capture={file}", "--", "true"))
        expect(file.stat().st_size >= size, "a later program emptied the capture")
        expect(not (host.home / "other").exists(), "a refused capture left a file")
    with endpoint(other):
        for option, value in (("--faults", "dup=1%"), ("--capture", "other")):
            other.refuse(other.command("run", option, value, "--", "true"), f"without {option}")
