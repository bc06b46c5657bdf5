"""Tests RoCEv2 between hosts, captures and faults, each test in namespaces of its own.

A host is a network namespace with a fabric of its own, and a veth to a bridge that leads nowhere
else. Programs run as nobody. Making namespaces takes root, so any other user's run goes through
sudo.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from catalogue import TESTS
from sandbox import run_all, run_suite, scratch

HERE = Path(__file__).resolve().parent
# Most tests wait for timers, or for a slow link.
CONCURRENT = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/test tests/hosts", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(TESTS)} (all)")
    parser.add_argument("--softib", type=Path, metavar="BINARY", required=True)
    args = parser.parse_args()
    if unknown := set(args.names) - set(TESTS):
        parser.error(f"no test is called {min(unknown)}; choose from {', '.join(TESTS)}")
    if not args.softib.is_file():
        parser.error(f"{args.softib} is not a file")
    return args


def install(binary: Path, tools: Path) -> None:
    """Puts softib and the tests' own programs where nobody can run them."""
    compiler = ["cc", "-std=gnu11", "-O2", "-Wall", "-Wextra", "-Werror", str(HERE / "endpoint.c")]
    subprocess.run([*compiler, "-libverbs", "-o", tools / "endpoint"], check=True)
    for script in ("framed.py", "scenes.py"):
        shutil.copyfile(HERE / script, tools / script)
    shutil.copyfile(binary, tools / "softib")
    for path in tools.iterdir():
        path.chmod(0o755)


def main() -> None:
    args = parse_arguments()
    with scratch() as tools:
        install(args.softib, tools)
        outcomes = run_all(HERE / "catalogue.py", tools, args.names or list(TESTS), CONCURRENT)
    if failed := [name for name, outcome in outcomes.items() if not outcome.passed]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    run_suite("hosts", main)
