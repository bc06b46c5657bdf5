"""Languages and libraries, each with a small server and client of the tests' own.

Most take `server PORT` or `client PORT ROUNDS SIZE`. A client compares each reply with its message.
"""

import re
import subprocess
from pathlib import Path

from evidence import PORT, expect_io_uring, number
from sandbox import PYTHON, Sandbox, expect

# So many that a stall of 100 ms in each would run into the time limit.
ROUNDS = 1000
SIZE = 8192


def prepared(box: Sandbox, name: str) -> str:
    """Something that tests/applications/prepare made, at a path that every user can reach."""
    source, place = (box.directory / "prepared").resolve(), box.directory / "mounted"
    expect((source / name).exists(), f"run `tests/applications/prepare {source}` first")
    place.mkdir()
    subprocess.run(["mount", "--bind", "--read-only", source, place], check=True)
    return str(place / name)


def exchange(box: Sandbox, *program: str, role: str = "client") -> int:
    """Runs a client, and returns its payload."""
    output = box.client(*program, role, str(PORT), str(ROUNDS), str(SIZE))
    expect(number(r"echoed (\d+)", output) == ROUNDS * SIZE, output)
    return 2 * ROUNDS * SIZE


def echo_with_io_uring(box: Sandbox, *program: str) -> None:
    """libuv adds sockets to epoll through a ring, but reads and writes them through libc."""
    with box.server(PORT, *program, "server", str(PORT)) as pid:
        box.prove("echo", exchange(box, *program))
        expect_io_uring(pid)


def echo_past_the_hooks(box: Sandbox, *program: str, role: str = "client") -> None:
    """These need only be right, whichever way their bytes go."""
    payload = exchange(box, *program, role=role)
    print(f"{role}: lo carried {box.take_count():,} bytes for a payload of {payload:,}")


def perl(box: Sandbox) -> None:
    script, clients = box.copy("guests/echo.pl"), 4
    with box.server(PORT, "perl", script, "server", str(PORT)):
        output = box.client("perl", script, "clients", str(PORT), str(clients))
    echoed = [int(count) for count in re.findall(r"^echoed (\d+)$", output, re.MULTILINE)]
    expect(len(echoed) == clients, output)
    box.prove("echo", 2 * sum(echoed))


def grpc(box: Sandbox) -> None:
    program = [PYTHON, box.copy("guests/grpc_echo.py")]
    with box.server(PORT, *program, "server", str(PORT)):
        for role in ("unary", "streaming"):
            box.prove(role, exchange(box, *program, role=role))


def php_streams(box: Sandbox) -> None:
    program = ["php", box.copy("guests/echo.php")]
    with box.server(PORT, *program, "streams-server", str(PORT)):
        box.prove("streams", exchange(box, *program, role="streams"))


def php_sockets(box: Sandbox) -> None:
    """PHP loads the extension with RTLD_DEEPBIND, which binds its calls straight to libc."""
    program = ["php", box.copy("guests/echo.php")]
    for server in ("sockets-server", "streams-server"):
        print(f"With the {server}:")
        with box.server(PORT, *program, server, str(PORT)):
            for role in ("sockets", "mixed"):
                echo_past_the_hooks(box, *program, role=role)


def smol(box: Sandbox) -> None:
    """It reads and writes through libc, but waits with inline system calls."""
    program = prepared(box, "debug/smol-echo")
    with box.server(PORT, program, "server", str(PORT)):
        echo_past_the_hooks(box, program)


def numpy(box: Sandbox) -> None:
    script = box.copy("guests/numpy_children.py")
    with box.server(PORT, PYTHON, script, "server", str(PORT), once=True):
        box.prove("echo", exchange(box, "env", "OPENBLAS_NUM_THREADS=2", PYTHON, script))


def uvloop(box: Sandbox) -> None:
    wheels = Path(prepared(box, "wheels/uvloop")).parent
    script = box.copy("guests/uvloop_echo.py")
    echo_with_io_uring(box, "env", f"PYTHONPATH={wheels}", PYTHON, script)


def node(box: Sandbox) -> None:
    echo_with_io_uring(box, prepared(box, "node/bin/node"), box.copy("guests/echo.js"))


def jvm(box: Sandbox) -> None:
    # Without its performance data, a JVM leaves nothing in /tmp.
    options = ["-XX:-UsePerfData", "-XX:TieredStopAtLevel=1"]
    source = box.copy("guests/Children.java")
    box.run(["javac", *(f"-J{option}" for option in options), "-d", str(box.home), source])
    program = ["java", *options, "-cp", str(box.home), "Children"]
    with box.server(PORT, *program, "server", str(PORT), once=True):
        box.prove("after the children", exchange(box, *program))
