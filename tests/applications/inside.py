"""What runs in a test's namespaces: inside.py SOFTIB DIRECTORY TEST [ARGUMENT...]."""

import sys
from pathlib import Path

import cpython
from applications import TESTS
from sandbox import Failure, Sandbox


def main(softib: str, directory: str, name: str, *arguments: str) -> None:
    box = Sandbox(Path(softib) if softib else None, Path(directory))
    if name == "cpython":
        cpython.run_part(box, *arguments)
    else:
        TESTS[name](box)
    box.control("down")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (Failure, OSError) as failure:
        sys.exit(str(failure))
