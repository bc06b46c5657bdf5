"""Small TCP servers and clients, for connections that begin or end badly.

Usage: scenes.py SCENE ADDRESS PORT
"""

import asyncio
import os
import select
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

Address = tuple[str, int]
Waiter = Callable[[], "select.poll | select.epoll"]
BULK = 3 << 20
CROWD = 500


def say(*words: object) -> None:
    print(*words, flush=True)


def await_cue() -> None:
    say("ready")
    sys.stdin.readline()


def accept(address: Address) -> socket.socket:
    with socket.create_server(address) as listener:
        return listener.accept()[0]


def exchange(peer: socket.socket, length: int = 5) -> socket.socket:
    peer.sendall(bytes(length))
    if peer.recv(length, socket.MSG_WAITALL) != bytes(length):
        sys.exit("a wrong answer")
    return peer


def expect_reset(peer: socket.socket) -> None:
    try:
        sys.exit(f"read {peer.recv(1)!r}, and no reset")
    except ConnectionResetError:
        pass


async def echo(address: Address) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionResetError):
            while part := await reader.read(1 << 16):
                writer.write(part)
        writer.close()

    await (await asyncio.start_server(answer, *address, backlog=CROWD)).serve_forever()


async def crowd(count: int, address: Address, half_closes: bool = True) -> None:
    async def call(number: int) -> None:
        reader, writer = await asyncio.open_connection(*address)
        writer.write(request := b"%d " % number * (1 + number * 10) + b"\n")
        if half_closes:
            writer.write_eof()
        if await reader.read() != request:
            sys.exit(f"a wrong answer on connection {number}")
        writer.close()

    await asyncio.gather(*map(call, range(count)))


def short_backlog(address: Address) -> None:
    """Its clients send no FIN: the kernel resets one that comes before a SYN cookie is back."""
    with socket.create_server(address, backlog=4) as listener:
        while True:
            with listener.accept()[0] as peer, peer.makefile("rb") as reader:
                time.sleep(0.01)
                peer.sendall(reader.readline())


def sink(address: Address) -> None:
    with accept(address) as peer, peer.makefile("rb") as reader:
        say("read", len(reader.read()))


def sink_without_blocking(waiter: Waiter, events: int, address: Address) -> None:
    with accept(address) as peer:
        peer.setblocking(False)
        waiting, count, reads = waiter(), 0, 0
        waiting.register(peer, events)
        while waiting.poll():
            reads += 1
            with suppress(BlockingIOError):
                while part := peer.recv(1 << 16):
                    count += len(part)
                break
    say("read", count, "in parts" if 10 < reads < 1000 else f"after {reads} waits")


def pour(address: Address) -> None:
    socket.create_connection(address).sendall(bytes(BULK))


def ignore(address: Address) -> None:
    with accept(address) as peer:
        select.select([peer], [], [])


def never_accept(address: Address) -> None:
    with socket.create_server(address):
        time.sleep(1000)


def read_late(seconds: float, address: Address) -> None:
    with socket.create_connection(address) as peer:
        await_cue()
        peer.sendall(b"request")
        time.sleep(seconds)
        expect_reset(peer)


def await_answer(waiter: Waiter | None, address: Address) -> None:
    with exchange(socket.create_connection(address)) as peer:
        await_cue()
        peer.sendall(b"request")
        say("sent")
        if waiter:
            waiting = waiter()
            waiting.register(peer, select.POLLIN)
            waiting.poll()
        expect_reset(peer)


def rest(address: Address) -> None:
    """One connection stays on SDP, and the other goes back with a full ring."""
    with socket.create_connection(address) as steady, socket.create_connection(address) as peer:
        exchange(steady, BULK)
        peer.sendall(bytes(BULK))
        time.sleep(1)
        peer.recv(BULK, socket.MSG_WAITALL)
        await_cue()


def hold(address: Address) -> None:
    peers = [exchange(socket.create_connection(address)) for _ in range(20)]
    await_cue()
    peers.clear()


def retry(address: Address) -> None:
    with socket.socket() as peer:
        while error := peer.connect_ex(address):
            say(os.strerror(error))
            time.sleep(0.1)
        exchange(peer, BULK)


def from_any_address(address: Address) -> None:
    exchange(socket.create_connection(address, source_address=("", 0)))


SCENES: dict[str, Callable[[Address], object]] = {
    "echo": lambda address: asyncio.run(echo(address)),
    "crowd": lambda address: asyncio.run(crowd(CROWD, address)),
    "queue": lambda address: asyncio.run(crowd(20, address, half_closes=False)),
    "short-backlog": short_backlog,
    "greet": lambda address: exchange(socket.create_connection(address)),
    "sink": sink,
    "sink-in-poll": partial(sink_without_blocking, select.poll, select.POLLIN),
    "sink-in-epoll": partial(sink_without_blocking, select.epoll, select.EPOLLIN | select.EPOLLET),
    "pour": pour,
    "ignore": ignore,
    "never-accept": never_accept,
    "read-soon": partial(read_late, 1),
    "read-late": partial(read_late, 6),
    "await-in-read": partial(await_answer, None),
    "await-in-poll": partial(await_answer, select.poll),
    "await-in-epoll": partial(await_answer, select.epoll),
    "rest": rest,
    "hold": hold,
    "retry": retry,
    "from-any-address": from_any_address,
}

if __name__ == "__main__":
    SCENES[sys.argv[1]]((sys.argv[2], int(sys.argv[3])))
