"""rdma-core's own suite, and other ways to reach its library."""

import gzip
import re
import tomllib
from pathlib import Path

from network import Network, expect_text
from proof import Report, debian_version, lone_host, through_device
from sandbox import PYTHON, expect, tail

SUITE = Path("/usr/share/doc/rdma-core/tests")
VENDORS = ("test_mlx5", "test_efa", "test_cuda")
LEAST_PASSES = 135
MESSAGE = "over the adapter"


def unpack_suite(directory: Path) -> None:
    directory.mkdir()
    for file in SUITE.iterdir():
        if file.is_file() and not file.name.startswith(VENDORS):
            text = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
            (directory / file.name.removesuffix(".gz")).write_bytes(text)


def pyverbs(network: Network) -> Report:
    host = lone_host(network)
    unpack_suite(host.home / "tests")
    output = host.succeed(host.verbs(f"{PYTHON} tests/run_tests.py"))
    verdict = re.search(r"^Ran (\d+) tests.*\n\nOK \(skipped=(\d+)\)$", output, re.MULTILINE)
    ran, skipped = map(int, verdict.groups()) if verdict else (0, 0)
    expect(ran - skipped >= LEAST_PASSES, f"too few tests passed:\n{tail(output)}")
    counts = f"{ran - skipped} pass, {skipped} skip themselves"
    return Report(
        debian_version("python3-pyverbs"), f"The {ran} vendor-neutral pyverbs tests: {counts}"
    )


def late_binding(network: Network) -> Report:
    host = lone_host(network)
    for name in ("libibverbs.so", "libibverbs.so.1"):
        with through_device(host, len(MESSAGE)):
            expect_text(
                host.succeed(host.verbs(f"{host.binary.parent}/late_binding {name}")), MESSAGE
            )
    return Report(
        debian_version("libibverbs-dev"),
        "A WRITE, with each function found by `dlvsym` as NCCL does",
    )


def crate(network: Network, name: str) -> Report:
    host = lone_host(network)
    with through_device(host, len(MESSAGE)):
        expect_text(host.succeed(host.verbs(f"{host.binary.parent}/with-{name}")), MESSAGE)
    lock = tomllib.loads((Path(__file__).parent / "crates/Cargo.lock").read_text())
    version = next(each["version"] for each in lock["package"] if each["name"] == name)
    return Report(version, "One verified message, with the crate's defaults")
