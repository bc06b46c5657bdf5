"""What the benchmark scripts share."""

import argparse
import math
import os
import re
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT = 60
BULK = 65536


class Failure(Exception):
    """A program that the benchmark runs went wrong."""


def capture(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    if done.returncode != 0:
        raise Failure(f"{' '.join(command)}: status {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stdout


def figure(pattern: str, output: str) -> float:
    """The number in the first group of the last match."""
    found = re.findall(pattern, output, re.MULTILINE)
    if not found:
        raise Failure(f"no result in this output:\n{output}")
    return float(found[-1])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def listening(port: int) -> bool:
    # Connecting to find out would use up a server's only accept.
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    rows = (line.split() for t in tables if t.exists() for line in t.read_text().splitlines())
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


@contextmanager
def serving(command: list[str], port: int) -> Iterator["subprocess.Popen[bytes]"]:
    """A server that is listening on entry and gone on exit."""
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + TIMEOUT
            while not listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise Failure("the server never listened")
                time.sleep(0.01)
            yield server
        except (Failure, subprocess.TimeoutExpired) as error:
            log.seek(0)
            raise Failure(f"{error}\n{' '.join(command)}:\n{log.read()}") from error
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


@dataclass(frozen=True)
class Rig:
    """Where the measurements run."""

    binary: Path
    fabric: Path
    cores: list[int]
    address: str = "127.0.0.1"  # the server's
    options: tuple[str, ...] = ()  # for `softib run`

    def softib(self, subcommand: str, *args: str) -> list[str]:
        return [str(self.binary), subcommand, "--fabric", str(self.fabric), *args]

    def verbs(self, end: int, *command: str) -> list[str]:
        """The command for an RDMA program. The server is end 0."""
        return self.softib("run", *self.options, "--", *command)

    def pair(self, server: list[str], client: list[str], port: int) -> str:
        """Runs both ends, each on its core, and returns the client's output."""
        with serving(["taskset", "-c", str(self.cores[0]), *server], port) as process:
            output = capture(["taskset", "-c", str(self.cores[1]), *client])
            if process.wait(TIMEOUT) != 0:
                raise Failure(f"the server ended with status {process.returncode}")
        return output


@contextmanager
def running_fabric(binary: Path, cores: list[int]) -> Iterator[Rig]:
    with tempfile.TemporaryDirectory(prefix="softib-benchmark-") as fabric:
        rig = Rig(binary, Path(fabric), cores)
        capture(rig.softib("up"))
        try:
            yield rig
        finally:
            capture(rig.softib("down"))


def perftest(program: str, size: int, count: int, rig: Rig) -> float:
    """Average microseconds for a latency program, else messages a second. Options may follow
    the program's name."""
    program, *extra = program.split()
    latency = program.endswith("_lat")
    # --output prints six decimals where the table has two, and a rate has no MB to misread.
    report = ["--output=latency"] if latency else ["--output=message_rate", "--noPeak"]
    # perftest reports 0 or inf when it was preempted while it calibrated its clock.
    for _ in range(5):
        port = free_port()
        options = ["-F", "-p", str(port), "-s", str(size), "-n", str(count), *report, *extra]
        server, client = (rig.verbs(end, program, *options) for end in range(2))
        output = rig.pair(server, [*client, rig.address], port)
        value = figure(r"^\s*(\d+\.\d+|inf|-?nan)\s*$", output)
        if 0 < value < math.inf:
            return value if latency else value * 1e6
    raise Failure(f"{program} could not calibrate its clock: the machine is too busy")


def qperf(test: str, size: int, rig: Rig) -> float:
    """Average microseconds for tcp_lat (qperf halves the round trip), else messages a second."""
    port = free_port()
    server = ["qperf", "--listen_port", str(port)]
    options = ["--unify_units", "--precision", "6", "--time", "1", "--msg_size", str(size)]
    output = rig.pair(server, [*server, rig.address, *options, test, "quit"], port)
    if test == "tcp_lat":
        return figure(r"latency\s*=\s*([\d.]+) ns", output) / 1e3
    return figure(r"bw\s*=\s*([\d.]+) bytes/sec", output) / size


def alternate(
    first: Callable[[], float], second: Callable[[], float], rounds: int
) -> tuple[list[float], list[float]]:
    """Each side's figures, from rounds in which they take turns to start."""
    figures: tuple[list[float], list[float]] = ([], [])
    sides = list(zip(figures, (first, second), strict=True))
    for _ in range(rounds):
        for values, measure in sides:
            values.append(measure())
        sides.reverse()
    return figures


def spread(values: list[float], unit: str) -> str:
    # Rounded first, so that 1234 is 1230 and not 1.23e+03.
    median, low, high = (float(f"{pick(values):.3g}") for pick in (statistics.median, min, max))
    return f"{median:g}{unit} ({low:g}–{high:g})"


@dataclass(frozen=True)
class Unit:
    name: str
    scale: float
    lower_is_better: bool = False


LATENCY = Unit("µs", 1, lower_is_better=True)
RATE = Unit("M/s", 1e-6)


def bandwidth(size: int) -> Unit:
    return Unit("GB/s", size / 1e9)


BANDWIDTH = bandwidth(BULK)


def table_row(
    first: tuple[str, Callable[[], float]],
    second: tuple[str, Callable[[], float]],
    unit: Unit,
    target: float | None,
    rounds: int,
) -> str:
    """Compares two named measurements. The target is for the first's figure over the second's."""
    ours, theirs = alternate(
        lambda: first[1]() * unit.scale, lambda: second[1]() * unit.scale, rounds
    )
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    ratio = statistics.median(ratios)
    cells = [
        first[0],
        spread(ours, f" {unit.name}"),
        second[0],
        spread(theirs, f" {unit.name}"),
        spread(ratios, "x"),
    ]
    if target is None:
        cells += ["", ""]
    elif unit.lower_is_better:
        cells += [f"at most {target}x", "met" if ratio <= target else "missed"]
    else:
        cells += [f"at least {target}x", "met" if ratio >= target else "missed"]
    return f"| {' | '.join(cells)} |"


def usage(pid: int) -> tuple[float, int]:
    """A process's CPU milliseconds and its threads' context switches, so far."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    ticks = int(fields[11]) + int(fields[12])
    status = "".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))
    switches = sum(int(n) for n in re.findall(r"ctxt_switches:\s*(\d+)", status))
    return ticks * 1000 / os.sysconf("SC_CLK_TCK"), switches


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else os.uname().machine}, Linux {os.uname().release}."


def build() -> Path:
    subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "softib"


def parse_arguments(
    parser: argparse.ArgumentParser, names: list[str], rounds: int
) -> argparse.Namespace:
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(names)} (default: all)")
    parser.add_argument(
        "--rounds", type=int, default=rounds, help=f"rounds for each row (default: {rounds})"
    )
    parser.add_argument("--cores", type=int, nargs=2, metavar=("SERVER", "CLIENT"))
    parser.add_argument("--softib", type=Path, help="measure this binary instead of building one")
    args = parser.parse_args()
    args.rows = args.rows or names
    args.cores = args.cores or sorted(os.sched_getaffinity(0))[:2]
    if unknown := set(args.rows) - set(names):
        parser.error(f"no row is called {min(unknown)}; choose from {', '.join(names)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if len(set(args.cores)) < 2:
        parser.error("the two ends need a core each")
    return args
