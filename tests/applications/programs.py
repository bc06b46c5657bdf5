"""Debian's TCP programs, each checked by its own results and by lo's counters."""

import csv
import hashlib
import json
import os
import random
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from sandbox import NOBODY, PYTHON, ROOT, TIMEOUT, Failure, Sandbox, expect, fabric_name, tail

HOST = "127.0.0.1"
PORT = 5000
MIB = 1 << 20


def number(pattern: str, output: str) -> float:
    found = re.search(pattern, output)
    if not found:
        raise Failure(f"nothing matches {pattern!r} in:\n{tail(output)}")
    return float(found[1])


def noise(length: int) -> bytes:
    return random.Random(length).randbytes(length)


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


NGINX = """
daemon off;
{user}
worker_processes 2;
pid {directory}/{owner}/nginx.pid;
error_log {directory}/{owner}/error.log;
events {{}}
http {{
    access_log off;
    sendfile on;
    keepalive_requests 100000000;
    {temporary}
    server {{ listen {host}:{port}; root {directory}; }}
}}
"""
DOWNLOAD = """
import hashlib, sys, urllib.request
print(hashlib.file_digest(urllib.request.urlopen(sys.argv[1]), "sha256").hexdigest())
"""


def nginx_command(box: Sandbox, owner: str) -> list[str]:
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    text = NGINX.format(
        user=f"user {NOBODY.pw_name} nogroup;" if owner == ROOT.pw_name else "",
        directory=box.directory,
        owner=owner,
        temporary=" ".join(f"{kind}_temp_path {box.home}/{kind};" for kind in kinds),
        host=HOST,
        port=PORT,
    )
    return ["nginx", "-e", "stderr", "-c", str(box.write("nginx.conf", text.encode()))]


def fetch_pages(box: Sandbox, owner: str) -> None:
    page, large = noise(16384), noise(64 * MIB)
    box.write("page", page)
    box.write("large", large)
    output = box.client("wrk", "-t", "1", "-c", "4", "-d", "2", f"http://{HOST}:{PORT}/page")
    expect("Socket errors" not in output and "Non-2xx" not in output, output)
    box.prove("wrk", int(number(r"(\d+) requests in", output)) * len(page))
    digest = box.client(PYTHON, "-c", DOWNLOAD, f"http://{HOST}:{PORT}/large").strip()
    expect(digest == hashlib.sha256(large).hexdigest(), f"the download is wrong: {digest}")
    box.prove("download", len(large))
    # The master replaces a worker that crashes, and only this log tells.
    errors = (box.directory / owner / "error.log").read_text()
    expect(not errors, f"nginx logged:\n{tail(errors)}")


def nginx(box: Sandbox) -> None:
    with box.server(PORT, *nginx_command(box, NOBODY.pw_name)):
        fetch_pages(box, NOBODY.pw_name)


def processes(field: str, value: int) -> list[int]:
    """Those whose /proc/PID/status has this value first in this field."""
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(FileNotFoundError, ProcessLookupError):
            if re.search(rf"^{field}:\s+{value}\b", status.read_text(), re.MULTILINE):
                found.append(int(status.parent.name))
    return found


def fabric_files(pids: Iterable[int]) -> set[int]:
    """The inodes of softib's shared memory that these processes have mapped or open."""
    inodes: set[int] = set()
    for pid in pids:
        maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
        inodes.update(int(line.split()[4]) for line in maps if "memfd:softib" in line)
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if "memfd:softib" in os.readlink(descriptor):
                    inodes.add(descriptor.stat().st_ino)
    return inodes


def nginx_root(box: Sandbox) -> None:
    box.fabric = fabric_name(box.directory)
    # So that root's fabric has memory to leak even if the master never asks for any.
    box.control("up", ROOT)
    with box.server(PORT, *nginx_command(box, ROOT.pw_name), user=ROOT) as master:
        fetch_pages(box, ROOT.pw_name)
        workers = set(processes("PPid", master)) & set(processes("Uid", NOBODY.pw_uid))
        expect(len(workers) == 2, f"{len(workers)} workers of 2 run as nobody")
        masters, held = fabric_files([master]), fabric_files(workers)
        roots = masters | fabric_files(processes("Uid", 0))
        expect(roots or not box.softib, "found no memfd:softib in root's fabric to compare with")
        expect(not held & roots, f"the workers hold root's memory: inodes {sorted(held & roots)}")
        print(
            f"memfd:softib files: the master has {len(masters)}, all of root's processes "
            f"{len(roots)}, the workers {len(held)} others"
        )
    box.control("down", ROOT)


def postgresql(box: Sandbox) -> None:
    versions = Path("/usr/lib/postgresql").glob("*/bin/postgres")
    postgres = max(versions, key=lambda path: float(path.parts[-3]), default=None)
    if not postgres:
        raise Failure("postgresql is not installed; see scripts/test")
    tools, data = postgres.parent, str(box.home / "data")
    box.run([f"{tools}/initdb", "--no-sync", "--auth=trust", "--locale=C", data])
    address = ["-h", HOST, "-p", str(PORT)]
    # With mmap, a server that is killed leaves nothing in /dev/shm.
    settings = ["--fsync=off", "--unix_socket_directories=", "--dynamic_shared_memory_type=mmap"]

    def query(text: str) -> str:
        return box.client(f"{tools}/psql", *address, "-XAt", "-c", text, "postgres").strip()

    with box.server(PORT, str(postgres), "-D", data, *address, *settings):
        # It listens before it accepts queries.
        deadline = time.monotonic() + TIMEOUT
        while "ready" not in Path(data, "postmaster.pid").read_text().split():
            expect(time.monotonic() < deadline, "the server never became ready")
            time.sleep(0.01)
        box.client(f"{tools}/pgbench", *address, "--initialize", "postgres")
        box.take_count()

        clients, each = 2, 1000
        box.client(f"{tools}/pgbench", *address, f"-c{clients}", f"-t{each}", "postgres")
        # The statements of one transaction are longer than this.
        box.prove("pgbench", clients * each * 350)
        books = query(
            "SELECT count(*), sum(delta) = (SELECT sum(abalance) FROM pgbench_accounts)"
            " FROM pgbench_history"
        )
        expect(books == f"{clients * each}|t", f"transactions|balanced is {books}")

        rows = query("SELECT aid, repeat(md5(aid::text), 10) FROM pgbench_accounts ORDER BY aid")
        wanted = (f"{n}|{hashlib.md5(b'%d' % n).hexdigest() * 10}" for n in range(1, 100_001))
        expect(rows == "\n".join(wanted), "the 100,000 rows are not those that were stored")
        box.prove("psql", 100_000 * 320)


def perl(box: Sandbox) -> None:
    script, clients = box.copy("echo.pl"), 4
    with box.server(PORT, "perl", script, "server", str(PORT)):
        output = box.client("perl", script, "clients", str(PORT), str(clients))
    echoed = [int(count) for count in re.findall(r"^echoed (\d+)$", output, re.MULTILINE)]
    expect(len(echoed) == clients, output)
    box.prove("echo", 2 * sum(echoed))


TESTS: dict[str, Callable[[Sandbox], None]] = {
    "iperf3": iperf3,
    "iperf3-reverse": partial(iperf3, options=("-R",)),
    "iperf3-parallel": partial(iperf3, options=("-P", "4"), streams=4),
    "nuttcp": nuttcp,
    "sockperf": sockperf,
    "redis": redis,
    "nginx": nginx,
    "nginx-root": nginx_root,
    "postgresql": postgresql,
    "perl": perl,
}
