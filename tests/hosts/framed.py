"""A TCP ping-pong of framed records, whose every byte is checked.

Usage: framed.py server|client ADDRESS PORT STYLE

In the styles `blocking` and `non-blocking`, which differ in how the client connects, each record
gets a different one back. In `half-close` the server answers only after the end of the stream. In
`exit` the client writes its records and exits at once. The server prints the bytes that crossed.
"""

import errno
import io
import os
import random
import select
import socket
import struct
import sys

# Around SDP's buffer sizes, and those whose last byte OFED's SDP lost.
LENGTHS = [0, 1, 28, 29, 4084, 4098, 4119, 12284, 16389, 20483, 22518, 65536, 262144, 1_000_001]
LENGTHS += random.Random(1).choices(range(8192), k=200)


def records(direction: str) -> list[bytes]:
    noise = random.Random(direction)
    return [struct.pack(">4sI", b"head", n) + noise.randbytes(n) + b"tail" for n in LENGTHS]


REQUESTS, REPLIES = records("there"), records("back")


def take(reader: io.BufferedReader, record: bytes) -> None:
    found = reader.read(len(record))
    if found != record:
        sys.exit(f"a record of {len(record)} bytes came as {len(found)}, or with wrong ones")


def take_end(reader: io.BufferedReader) -> None:
    if reader.read():
        sys.exit("there are bytes after the last record")


def serve(listener: socket.socket, style: str) -> None:
    listener.listen()
    with listener.accept()[0] as peer, peer.makefile("rb") as reader:
        for request, reply in zip(REQUESTS, REPLIES, strict=True):
            take(reader, request)
            if style.endswith("blocking"):
                peer.sendall(reply)
        take_end(reader)
        if style == "half-close":
            peer.sendall(b"".join(REPLIES))
    print("crossed", sum(map(len, REQUESTS if style == "exit" else REQUESTS + REPLIES)))


def connect_without_blocking(peer: socket.socket, address: tuple[str, int]) -> None:
    peer.setblocking(False)
    if (error := peer.connect_ex(address)) in (0, errno.EINPROGRESS):
        if not select.select([], [peer], [], 30)[1]:
            sys.exit("the socket never became writable")
        error = peer.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if error:
        sys.exit(f"connect: {os.strerror(error)}")
    peer.setblocking(True)


def call(peer: socket.socket, address: tuple[str, int], style: str) -> None:
    if style == "non-blocking":
        connect_without_blocking(peer, address)
    else:
        peer.connect(address)
    if peer.getpeername()[:2] != address:
        sys.exit(f"the peer's name is {peer.getpeername()}")
    with peer.makefile("rb") as reader:
        for request, reply in zip(REQUESTS, REPLIES, strict=True):
            peer.sendall(request)
            if style.endswith("blocking"):
                take(reader, reply)
        if style == "exit":
            os._exit(0)
        peer.shutdown(socket.SHUT_WR)
        if style == "half-close":
            take(reader, b"".join(REPLIES))
        take_end(reader)


def main(role: str, host: str, port: str, style: str) -> None:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as end:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if role == "server":
            end.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            end.bind((host, int(port)))
            serve(end, style)
        else:
            call(end, (host, int(port)), style)


if __name__ == "__main__":
    main(*sys.argv[1:])
