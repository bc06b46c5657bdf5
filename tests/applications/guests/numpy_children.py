"""numpy_children.py server PORT, or numpy_children.py client PORT ROUNDS SIZE.

The client starts children while OpenBLAS is at work. Its fork handler would then hang, so
`subprocess` relies on vfork running none.
"""

import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy  # type: ignore[import-not-found]

HOST = "127.0.0.1"
CHILDREN = 20
ORDER = 400


def serve(port: int) -> None:
    with socket.create_server((HOST, port)) as listener, listener.accept()[0] as peer:
        while data := peer.recv(65536):
            peer.sendall(data)


def multiply(done: threading.Event) -> int:
    ones, products = numpy.ones((ORDER, ORDER)), 0
    while not done.is_set():
        if not (ones @ ones == ORDER).all():
            sys.exit("a product is wrong")
        products += 1
    return products


def start_children() -> None:
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        products = pool.submit(multiply, done)
        try:
            for child in range(CHILDREN):
                if subprocess.check_output(["echo", str(child)]) != b"%d\n" % child:
                    sys.exit(f"child {child} said something else")
        finally:
            done.set()
    if not products.result():
        sys.exit("nothing was multiplied meanwhile")


def exchange(port: int, rounds: int, size: int) -> None:
    if "openblas" not in Path("/proc/self/maps").read_text():
        sys.exit("numpy does not use OpenBLAS; see scripts/test")
    chance = numpy.random.default_rng(size)
    with socket.create_connection((HOST, port)) as peer, peer.makefile("rb") as replies:
        for index in range(rounds):
            if index == rounds // 2:
                start_children()
            message = chance.bytes(size)
            peer.sendall(message)
            if replies.read(size) != message:
                sys.exit(f"round {index} came back changed")
    print(f"echoed {rounds * size}")


if __name__ == "__main__":
    if sys.argv[1] == "server":
        serve(int(sys.argv[2]))
    else:
        exchange(*map(int, sys.argv[2:]))
