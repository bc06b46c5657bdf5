"""Releases from conda-forge, which are later than Debian's."""

from functools import partial
from pathlib import Path

import middleware
import mpi
from machines import NEWEST, NEWEST_OPEN_MPI
from network import PORT, Network, administer, converse, expect_text
from proof import Report, lone_host, through_device
from sandbox import expect

LIBRARIES = ("libibverbs.so.1", "librdmacm.so.1", "libibumad.so.3", "libmlx5.so.1", "libefa.so.1")


def version(package: str, prefix: Path = NEWEST) -> str:
    record = next(prefix.glob(f"conda-meta/{package}-[0-9]*.json"))
    return record.stem.rsplit("-", 2)[1]


def exports(library: Path) -> set[str]:
    symbols = administer(f"nm -D --defined-only --format=just-symbols {library}").split()
    return {symbol for symbol in symbols if "@@" in symbol and "PRIVATE" not in symbol}


def rdma_core(network: Network) -> Report:
    host = lone_host(network)
    host.succeed([str(host.binary), "install-libs", "libraries"])
    ours = exports(host.home / "libraries/libibverbs.so.1")
    for name in LIBRARIES:
        theirs = exports(NEWEST / "lib" / name)
        expect(theirs and theirs <= ours, f"softib lacks these of {name}: {sorted(theirs - ours)}")
    programs = NEWEST / "bin"
    source, program = Path(__file__).parent / "new_verbs.c", host.home / "new_verbs"
    paths = f"-I{NEWEST}/include -L{NEWEST}/lib"
    administer(f"cc -Wall -Werror {paths} {source} -libverbs -o {program}")
    expect_text(host.succeed(host.verbs("./new_verbs")), "as documented")
    expect_text(host.succeed(host.verbs(f"{programs}/ibv_devinfo -v")), "PORT_ACTIVE")
    for kind in ("rc", "uc", "ud", "srq", "xsrq"):
        line = f"{programs}/ibv_{kind}_pingpong -n 20 -s 1024 -p {PORT}"
        with through_device(host, 2 * 20 * 1024):
            converse(host, host.verbs(line), host, host.verbs(f"{line} 127.0.0.1"))
    line = f"{programs}/rping -V -C 10 -S 1000 -a 127.0.0.1 -p {PORT}"
    with through_device(host, 2 * 10 * 1000):
        converse(host, host.verbs(f"{line} -s"), host, host.verbs(f"{line} -c"))
    ran = "Every public symbol is present; `ibv_devinfo`, the five ping-pongs and `rping`"
    return Report(version("rdma-core"), ran)


def ucx(network: Network) -> Report:
    middleware.ucx_everywhere(network, f"{NEWEST}/bin/ucx_perftest")
    return Report(version("ucx"), middleware.UCX_RAN)


def libfabric(network: Network) -> Report:
    host = lone_host(network)
    # The package has no programs, so Debian's runs on its library.
    launcher = f"env LD_LIBRARY_PATH={NEWEST}/lib"
    release = version("libfabric")
    expect_text(host.succeed(host.verbs(f"{launcher} fi_info --version")), f"libfabric: {release}")
    middleware.libfabric_everywhere(network, f"{launcher} fi_pingpong")
    return Report(release, middleware.LIBFABRIC_RAN)


MPICH = mpi.Mpi(
    compiler=f"{NEWEST}/bin/mpicc -cc=gcc -Wl,-rpath,{NEWEST}/lib",
    launcher=f"{NEWEST}/bin/mpirun",
    version=partial(version, "mpich"),
    within="-genv MPIR_CVAR_NOLOCAL 1",
    also_plain=True,
)
# Of libfabric's providers it likes `sockets` best, whatever the device.
VERBS = "-genv MPIR_CVAR_CH4_NETMOD ofi -genv FI_PROVIDER verbs"
MPICH_ON_LIBFABRIC = MPICH._replace(
    within=f"{VERBS} {MPICH.within}", between=VERBS, also_plain=False, launcher_needs_device=True
)
OPEN_MPI = mpi.Mpi(
    f"env OMPI_CC=gcc {NEWEST_OPEN_MPI}/bin/mpicc",
    f"{NEWEST_OPEN_MPI}/bin/mpirun",
    partial(version, "openmpi", NEWEST_OPEN_MPI),
    # It gives them to libfabric's rxd, where they hang over UDP too; see docs/compatibility.md.
    additions=0,
)
OPEN_MPI_ON_UCX = OPEN_MPI._replace(within="--mca osc ucx", between="--mca osc ucx", additions=20)
