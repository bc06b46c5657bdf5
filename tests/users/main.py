"""Tests SDP between users, behind firewalls and without its daemon.

Each test has namespaces of its own, checks every byte, and tells from the loopback's counters
which way the bytes went. Making namespaces takes root, so any other user's run goes through sudo.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from catalogue import TESTS
from sandbox import run_all, run_suite, scratch

HERE = Path(__file__).resolve().parent
CONCURRENT = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/test tests/users", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(TESTS)} (all)")
    parser.add_argument("--softib", type=Path, metavar="BINARY", required=True)
    parser.add_argument(
        "--native", action="store_true", help="leave softib out, and expect the payload on lo"
    )
    args = parser.parse_args()
    if unknown := set(args.names) - set(TESTS):
        parser.error(f"no test is called {min(unknown)}; choose from {', '.join(TESTS)}")
    if not args.native and not args.softib.is_file():
        parser.error(f"{args.softib} is not a file")
    return args


def install(binary: Path | None, tools: Path) -> None:
    """Puts softib and the tests' own programs where every user can run them."""
    compiler = ["cc", "-O2", "-Wall", "-Wextra", "-Werror", str(HERE / "as_in_docker.c")]
    subprocess.run([*compiler, "-o", tools / "as_in_docker"], check=True)
    shutil.copyfile(HERE / "puppet.py", tools / "puppet.py")
    if binary:
        shutil.copyfile(binary, tools / "softib")
    for path in tools.iterdir():
        path.chmod(0o755)


def main() -> None:
    args = parse_arguments()
    with scratch() as tools:
        install(None if args.native else args.softib, tools)
        outcomes = run_all(HERE / "catalogue.py", tools, args.names or list(TESTS), CONCURRENT)
    if failed := [name for name, outcome in outcomes.items() if not outcome.passed]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    run_suite("users", main)
