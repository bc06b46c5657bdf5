"""Runs a share of one of CPython's test modules: cpython_cases.py MODULE INDEX COUNT RESULTS.

Each event is written at once, as a JSON line, so that a hang or a crash loses no result and names
its case. regrtest's --junit-xml writes only at the end, and in 3.11.2 crashes on test_socket.
"""

import faulthandler
import gc
import importlib
import json
import signal
import sys
import unittest
from collections.abc import Iterator
from typing import TextIO

CASE_SECONDS = 90


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from flatten(test)
        else:
            yield test


class Recorder(unittest.TestResult):
    def __init__(self, file: TextIO) -> None:
        super().__init__()
        self.file = file

    def record(self, name: str, result: str, detail: str = "") -> None:
        print(json.dumps([name, result, detail]), file=self.file, flush=True)

    def drain(self, current: str | None = None) -> bool:
        """Records all but successes; says whether the current case was among them."""
        found: dict[str, tuple[str, str]] = {}
        for result, cases in (
            ("skipped", self.skipped),
            ("failed as expected", self.expectedFailures),
            ("failed", self.failures),
            ("error", self.errors),
        ):
            # A subtest counts for its case.
            found |= {getattr(c, "test_case", c).id(): (result, detail) for c, detail in cases}
            cases.clear()
        found |= {case.id(): ("passed unexpectedly", "") for case in self.unexpectedSuccesses}
        self.unexpectedSuccesses.clear()
        for name, (result, detail) in found.items():
            self.record(name, result, detail)
        return current in found

    def startTest(self, test: unittest.TestCase) -> None:
        super().startTest(test)
        self.record(test.id(), "hung or crashed")
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True, file=2)

    def stopTest(self, test: unittest.TestCase) -> None:
        super().stopTest(test)
        if not self.drain(test.id()):
            self.record(test.id(), "passed")


def main(module: str, index: str, count: str, results: str) -> None:
    faulthandler.enable()
    # A shell's background job inherits SIGINT ignored, and test_asyncio then waits for ever.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # As under regrtest with no -u: no network resource, nor any other.
    vars(importlib.import_module("test.support")).update(use_resources=[], verbose=0)
    suite = unittest.defaultTestLoader.loadTestsFromModule(
        importlib.import_module(f"test.{module}")
    )
    if errors := unittest.defaultTestLoader.errors:
        sys.exit(str(errors[0]))
    # A network namespace does not confine AF_VSOCK.
    cases = [case for case in flatten(suite) if "VSOCK" not in case.id()]
    # Many cases collect garbage, and would otherwise spend most of their time on the loaded suite.
    gc.freeze()
    with open(results, "w") as file:
        recorder = Recorder(file)
        unittest.TestSuite(cases[int(index) :: int(count)]).run(recorder)
        recorder.drain()


if __name__ == "__main__":
    main(*sys.argv[1:])
