"""The latest releases, so that a new upstream symbol does not go unnoticed."""

from pathlib import Path

import middleware
from network import PORT, Host, Network, administer, converse, expect_text
from proof import Report, lone_host, through_device
from sandbox import expect

LIBRARIES = ("libibverbs.so.1", "librdmacm.so.1", "libibumad.so.3", "libmlx5.so.1", "libefa.so.1")


def prefix(host: Host) -> Path:
    return host.binary.parent / "newest"


def version(host: Host, package: str) -> str:
    record = next(prefix(host).glob(f"conda-meta/{package}-[0-9]*.json"))
    return record.stem.rsplit("-", 2)[1]


def exports(library: Path) -> set[str]:
    symbols = administer(f"nm -D --defined-only --format=just-symbols {library}").split()
    return {symbol for symbol in symbols if "@@" in symbol and "PRIVATE" not in symbol}


def rdma_core(network: Network) -> Report:
    host = lone_host(network)
    host.succeed([str(host.binary), "install-libs", "libraries"])
    ours = exports(host.home / "libraries/libibverbs.so.1")
    for name in LIBRARIES:
        theirs = exports(prefix(host) / "lib" / name)
        expect(theirs and theirs <= ours, f"softib lacks these of {name}: {sorted(theirs - ours)}")
    programs = prefix(host) / "bin"
    source, program = Path(__file__).parent / "new_verbs.c", host.home / "new_verbs"
    paths = f"-I{prefix(host)}/include -L{prefix(host)}/lib"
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
    return Report(version(host, "rdma-core"), ran)


def ucx(network: Network) -> Report:
    host = lone_host(network)
    # Its strong fence READs with a key that only an mlx5 peer has; docs/compatibility.md says more.
    weak = "UCX_FENCE_MODE=weak"
    middleware.ucx_perftest(host, f"{weak} {prefix(host)}/bin/ucx_perftest")
    return Report(version(host, "ucx"), f"{middleware.UCX_RAN} and `{weak}`")


def libfabric(network: Network) -> Report:
    host = lone_host(network)
    # The package has no programs, so Debian's runs on its library.
    launcher = f"env LD_LIBRARY_PATH={prefix(host)}/lib"
    release = version(host, "libfabric")
    expect_text(host.succeed(host.verbs(f"{launcher} fi_info --version")), f"libfabric: {release}")
    middleware.fi_pingpong(host, f"{launcher} fi_pingpong")
    return Report(release, middleware.LIBFABRIC_RAN)
