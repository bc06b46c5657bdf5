"""Runs unmodified TCP programs under `softib sdp`, each test in namespaces of its own.

A test checks the program's own results, and that the payload did not cross the loopback
interface. Making namespaces takes root, so any other user's run goes through sudo.
"""

import argparse
import shutil
import sys
import textwrap
import time
from pathlib import Path

import cpython
from catalogue import TESTS
from sandbox import Outcome, isolate, run_suite, scratch

HERE = Path(__file__).resolve().parent
NAMES = [*TESTS, "cpython"]
SECONDS = 120


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/test tests/applications", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)} (all)")
    parser.add_argument("--softib", type=Path, metavar="BINARY", required=True)
    parser.add_argument(
        "--native", action="store_true", help="leave softib out, and expect the payload on lo"
    )
    parser.add_argument(
        "--prepared",
        type=Path,
        metavar="DIRECTORY",
        required=True,
        help="as given to tests/applications/prepare",
    )
    parser.add_argument("--short", action="store_true", help="leave out cpython, the long one")
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"no test is called {min(unknown)}; choose from {', '.join(NAMES)}")
    if not args.native and not args.softib.is_file():
        parser.error(f"{args.softib} is not a file")
    return args


def run_test(name: str, tools: Path | None, prepared: Path) -> Outcome:
    if name == "cpython":
        return cpython.compare(tools)
    with scratch() as directory:
        (directory / "prepared").symlink_to(prepared.resolve())
        return isolate(HERE / "catalogue.py", tools, directory, [name], SECONDS, [prepared])


def main() -> None:
    args = parse_arguments()
    failed = []
    with scratch() as tools:
        if not args.native:
            shutil.copyfile(args.softib, tools / "softib").chmod(0o755)
        for name in args.names or (list(TESTS) if args.short else NAMES):
            start = time.monotonic()
            outcome = run_test(name, None if args.native else tools, args.prepared)
            verdict = "ok" if outcome.passed else "FAILED"
            print(f"{name}: {verdict} ({time.monotonic() - start:.1f} s)")
            print(textwrap.indent(outcome.output.rstrip(), "    "), flush=True)
            if not outcome.passed:
                failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    run_suite("applications", main)
