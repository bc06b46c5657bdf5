"""Driving endpoint.c."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from network import Host, Program
from sandbox import Failure, expect

MESSAGE = 65536
SECONDS = 120


class Card(NamedTuple):
    """What a peer needs to know."""

    qpn: int
    key: int
    address: int


class Endpoint:
    def __init__(self, program: Program, orders: socket.socket) -> None:
        self.program, self.orders, self.answers = program, orders, orders.makefile()
        self.card = Card(*map(int, self._line().split()))

    def _line(self) -> str:
        try:
            line = self.answers.readline()
        except TimeoutError as error:
            raise Failure("the endpoint did not answer") from error
        expect(line, "the endpoint has ended")
        return line

    def connect(self, ipv4: str, peer: Card, psn: int, timeout: int = 14, retries: int = 7) -> None:
        fields = (f"::ffff:{ipv4}", *peer, psn, timeout, retries)
        self.orders.sendall(f"{' '.join(map(str, fields))}\n".encode())
        self.answer()

    def order(self, order: str, count: int = 0) -> None:
        self.orders.sendall(f"{order} {count}\n".encode())

    def answer(self) -> int:
        return int(self._line())

    def ask(self, order: str, count: int = 0) -> int:
        self.order(order, count)
        return self.answer()


@contextmanager
def endpoint(host: Host) -> Iterator[Endpoint]:
    ours, theirs = socket.socketpair()
    ours.settimeout(SECONDS)
    command = host.verbs(str(host.binary.with_name("endpoint")))
    with ours, host.start(command, theirs.fileno()) as program:
        theirs.close()
        yield Endpoint(program, ours)


@contextmanager
def connected(
    first: Host, second: Host, psn: int = 0, timeout: int = 14, retries: int = 7
) -> Iterator[tuple[Endpoint, Endpoint]]:
    with endpoint(first) as one, endpoint(second) as other:
        one.connect(second.address, other.card, psn, timeout, retries)
        other.connect(first.address, one.card, psn, timeout, retries)
        yield one, other


def stream(sender: Endpoint, receiver: Endpoint, count: int) -> None:
    """SENDs and WRITEs in turn. The receiver checks their order and every byte."""
    receiver.order("receive", count)
    expect(sender.ask("send", count) == receiver.answer() == count, "messages are missing")
