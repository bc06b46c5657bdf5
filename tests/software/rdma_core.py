"""rdma-core's own suite, and other ways to reach its library."""

import gzip
import re
import tomllib
from collections import Counter
from pathlib import Path

from network import MIB, Host, Network, expect_text
from proof import Report, debian_version, lone_host, through_device
from sandbox import PYTHON, expect

SUITE = Path("/usr/share/doc/rdma-core/tests")
VENDORS = ("test_mlx5", "test_efa", "test_cuda")
MESSAGE = "over the adapter"


def unpack_suite(directory: Path) -> None:
    directory.mkdir()
    for file in SUITE.iterdir():
        if file.is_file() and not file.name.startswith(VENDORS):
            text = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
            (directory / file.name.removesuffix(".gz")).write_bytes(text)


def run_suite(host: Host, least: int) -> Report:
    unpack_suite(host.home / "tests")
    with through_device(host, MIB):
        output = host.succeed(host.verbs(f"{PYTHON} tests/run_tests.py -v"))
    verdict = re.search(r"^Ran (\d+) tests.*\n\nOK \(skipped=(\d+)\)$", output, re.MULTILINE)
    ran, skipped = map(int, verdict.groups()) if verdict else (0, 0)
    reasons = Counter(re.findall(r"\bskipped (.*)", output))
    print(*(f"{count:3} skip: {reason}" for reason, count in reasons.most_common()), sep="\n")
    expect(ran - skipped >= least, f"{ran - skipped} tests passed, not {least}")
    counts = f"{ran - skipped} pass, {skipped} skip themselves"
    return Report(
        debian_version("python3-pyverbs"), f"The {ran} vendor-neutral pyverbs tests: {counts}"
    )


def pyverbs(network: Network, least: int = 150) -> Report:
    return run_suite(lone_host(network), least)


def pyverbs_on_roce(network: Network) -> Report:
    host = network.host()
    host.keep_up()
    report = run_suite(host, 151)
    return report._replace(what_ran=f"On RoCE. {report.what_ran}")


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
