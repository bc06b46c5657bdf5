"""Open MPI and MPICH, running ranks.c."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from machines import DOCS, Cluster
from network import MIB, Host, crossing, expect_text
from proof import (
    REFUSED_FENCE,
    Report,
    debian_version,
    expect_no_errors,
    lone_host,
    roce_pair,
    through_device,
)
from sandbox import PATH, expect

# What the point-to-point and collective calls of two ranks send, at the least.
MESSAGES = 5 * MIB
# The same with the one-sided calls.
EVERYTHING = MESSAGES + 8 * MIB
# With socat on the other host, this stands in for ssh and its server.
SSH = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1; shift
echo "$*" | socat -t 100 - "TCP:$host:2222"
"""


class Mpi(NamedTuple):
    compiler: str
    launcher: str
    version: Callable[[], str]
    # The options without which it leaves any adapter alone, within a host and between hosts.
    within: str = ""
    between: str = ""
    # What the device must carry between hosts. Within one, windows can be in shared memory.
    payload: int = EVERYTHING
    known_errors: tuple[str, ...] = ()
    # Whether a run without those options comes first, which must be right whichever way it goes.
    also_plain: bool = False
    additions: int = 20
    # Whether the ranks look for their adapter among the PCI devices that the launcher has seen.
    launcher_needs_device: bool = False


OPEN_MPI = Mpi(
    "mpicc.openmpi",
    "mpirun.openmpi",
    partial(debian_version, "openmpi-bin"),
    within="--mca mtl ofi",
    between="--mca mtl ofi",
    payload=MESSAGES,
    also_plain=True,
)
OPEN_MPI_ON_UCX = OPEN_MPI._replace(
    within="--mca pml ucx --mca osc ucx -x UCX_TLS=rc_verbs,ud_verbs",
    between="--mca pml ucx --mca osc ucx",
    payload=EVERYTHING,
    known_errors=REFUSED_FENCE,
    also_plain=False,
)
MPICH = Mpi("mpicc.mpich", "mpirun.mpich", partial(debian_version, "mpich"))


def build(mpi: Mpi, host: Host) -> Path:
    source = host.write("ranks.c", (Path(__file__).parent / "ranks.c").read_bytes())
    flags = "-std=gnu11 -O1 -Wall -Wextra -Werror"
    host.succeed(f"{mpi.compiler} {flags} {source} -o my-program".split())
    return host.home / "my-program"


def launch(mpi: Mpi, host: Host, command: list[str]) -> None:
    output = host.succeed(command)
    expect_text(output, "rank 0 of 2 is right", "rank 1 of 2 is right")
    # Several are installed, and the loader could have taken another.
    expect_text(output, mpi.version())
    expect_no_errors(output, but=mpi.known_errors)


def report(mpi: Mpi, where: str, options: str) -> Report:
    given = f"with `{options}`" if options else "with no options"
    omitted = "" if mpi.additions else ", and without `MPI_Fetch_and_op`"
    return Report(mpi.version(), f"{where}, {given}{omitted}")


def one_host(cluster: Cluster, mpi: Mpi) -> Report:
    host = lone_host(cluster)
    program = f"{build(mpi, host)} {mpi.additions}"
    if mpi.also_plain:
        launch(mpi, host, host.verbs(f"{mpi.launcher} -n 2 {program}"))
    with through_device(host, MESSAGES):
        launch(mpi, host, host.verbs(f"{mpi.launcher} -n 2 {mpi.within} {program}"))
    return report(mpi, "1 host", mpi.within)


def two_hosts(cluster: Cluster, mpi: Mpi) -> Report:
    cluster.replace("/usr/bin/ssh", SSH)
    first, second = roce_pair(cluster)
    rank = first.write(
        "rank",
        f"exec {first.binary} run --fabric {cluster.directory}/$(hostname)/fabric"
        f" --link roce --addr $(hostname -i) -- {build(mpi, first)} {mpi.additions}".encode(),
    )

    def start(host: Host, line: str) -> list[str]:
        return host.verbs(line) if mpi.launcher_needs_device else line.split()

    line = f"{mpi.launcher} -host {first.name},{second.name} -n 2"
    with second.serve(start(second, "socat TCP-LISTEN:2222,fork EXEC:sh,stderr"), 2222):
        if mpi.also_plain and mpi.between:
            launch(mpi, first, start(first, f"{line} sh {rank}"))
        with crossing(first, mpi.payload), through_device(first, mpi.payload, second):
            launch(mpi, first, start(first, f"{line} {mpi.between} sh {rank}"))
    return report(mpi, "2 hosts over RoCE", mpi.between)


def recipe(cluster: Cluster) -> Report:
    """Runs the line as the page has it. Its own --require-traffic is the proof."""
    page = (DOCS / "recipes.md").read_text()
    lines = re.findall(r"^    (softib run .*--require-traffic=.* mpirun .*)$", page, re.MULTILINE)
    expect(len(lines) == 1, "docs/recipes.md has no single recipe for mpirun")
    host = cluster.host()
    build(OPEN_MPI, host)
    launch(OPEN_MPI, host, ["env", f"PATH={host.binary.parent}:{PATH}", "sh", "-c", lines[0]])
    return Report(OPEN_MPI.version(), "The [recipe](recipes.md#mpirun), as it is written")
