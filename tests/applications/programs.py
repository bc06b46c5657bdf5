"""Benchmarks and Redis, each checked by its own results and by lo's counters."""

import csv
import json
from functools import partial

from evidence import HOST, MIB, PORT, noise, number
from sandbox import Sandbox, expect


def iperf3(box: Sandbox, options: tuple[str, ...] = (), streams: int = 1) -> None:
    with box.server(PORT, "iperf3", "-s", "-1", "-B", HOST, "-p", str(PORT), once=True):
        output = box.client("iperf3", "-c", HOST, "-p", str(PORT), "-t", "1", "--json", *options)
        expect(output.startswith("{"), f"more than a report:\n{output[:1000]}")
        report = json.loads(output)
        expect("error" not in report, f"iperf3: {report.get('error')}")
    ends = report["end"]["streams"]
    expect(len(ends) == streams, f"{len(ends)} streams of {streams}")
    for end in ends:
        sent, received = end["sender"]["bytes"], end["receiver"]["bytes"]
        # The receiver stops counting when the time is up, whatever is still in the buffers.
        expect(0 < received <= sent + MIB, f"sent {sent} bytes, received {received}")
        expect(sent - received < 32 * MIB, f"sent {sent} bytes, received only {received}")
    box.prove("stream", report["end"]["sum_received"]["bytes"])


def nuttcp(box: Sandbox) -> None:
    megabytes = 1024
    with box.server(PORT, "nuttcp", "-S", "--nofork", f"-P{PORT}"):
        for what, direction in (("transmit", "-t"), ("receive", "-r")):
            amount = [f"-l{MIB // 16}", f"-n{megabytes * 16}"]
            output = box.client("nuttcp", direction, "-fparse", f"-P{PORT}", *amount, HOST)
            received = number(r"megabytes=([\d.]+)", output)
            expect(received == megabytes, f"{received} MiB of {megabytes} arrived")
            box.prove(what, megabytes * MIB)


def sockperf(box: Sandbox) -> None:
    size = 1000
    common = ["--tcp", "-i", HOST, "-p", str(PORT)]
    with box.server(PORT, "sockperf", "server", *common):
        # sockperf's log of times is sized for this rate; at its default, a fast run overflows it.
        options = ["-t", "1", "-m", str(size), "--mps", "2000000", "--data-integrity"]
        output = box.client("sockperf", "ping-pong", *common, *options)
    clean = "dropped messages = 0; # duplicated messages = 0; # out-of-order messages = 0"
    expect(clean in output and "ERROR" not in output, output)
    sent = number(r"Total Run.*SentMessages=(\d+)", output)
    received = number(r"Total Run.*ReceivedMessages=(\d+)", output)
    expect(sent - received in (0, 1), f"{sent} messages had {received} replies")
    box.prove("ping-pong", 2 * size * int(received))


def redis(box: Sandbox) -> None:
    requests, size = 20_000, 1000
    address = ["-h", HOST, "-p", str(PORT)]
    cli = partial(box.client, "redis-cli", *address)
    with box.server(PORT, "redis-server", "--bind", HOST, "--port", str(PORT), "--save", ""):
        load = ["-t", "set,get,incr", "-c", "10", "-n", str(requests), "-d", str(size)]
        output = box.client("redis-benchmark", *address, *load, "--csv")
        done = [row[0] for row in csv.reader(output.splitlines())]
        expect(done == ["test", "SET", "GET", "INCR"], output)
        counter = cli("get", "counter:__rand_int__").strip()
        expect(counter == str(requests), f"{requests} increments gave {counter}")
        box.prove("redis-benchmark", 2 * requests * size)

        value = noise(16 * MIB).hex()
        command = f"*3\r\n$3\r\nSET\r\n$5\r\nlarge\r\n${len(value)}\r\n{value}\r\n"
        file = box.write("commands", command.encode())
        pipe = ["sh", "-c", 'exec "$@" <"$0"', str(file), "redis-cli", *address, "--pipe"]
        output = box.client(*pipe)
        expect("errors: 0, replies: 1" in output, output)
        expect(cli("get", "large") == f"{value}\n", "the value came back changed")
        box.prove("redis-cli", 2 * len(value))
