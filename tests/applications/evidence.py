"""What the tests send, and how they read programs' output and state."""

import os
import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sandbox import TIMEOUT, Failure, expect, tail

HOST = "127.0.0.1"
PORT = 5000
MIB = 1 << 20


def number(pattern: str, output: str) -> float:
    found = re.search(pattern, output)
    if not found:
        raise Failure(f"nothing matches {pattern!r} in:\n{tail(output)}")
    return float(found[1])


def noise(length: int) -> bytes:
    return random.Random(length).randbytes(length)


def wait_until(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        expect(time.monotonic() < deadline, f"waited in vain until {what}")
        time.sleep(0.02)


def processes(field: str, value: int) -> list[int]:
    """Those whose /proc/PID/status has this value first in this field."""
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(FileNotFoundError, ProcessLookupError):
            if re.search(rf"^{field}:\s+{value}\b", status.read_text(), re.MULTILINE):
                found.append(int(status.parent.name))
    return found


def expect_io_uring(pid: int) -> None:
    """Programs do without a ring where they get none, and the test would then prove less."""
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(descriptor) == "anon_inode:[io_uring]":
                return
    raise Failure("the server has no io_uring")
