"""A program that makes the socket calls that it is told to, and checks every byte that it reads.

Standard input is a socket. Each line there is a JSON list of a method of Puppet and its arguments,
and is answered with a line that has the result. Such lists on the command line take the place of
standard input. An exception ends the program.
"""

import json
import os
import random
import select
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress

# A prime, so that no buffer size is a multiple of it.
PERIOD = 65521
PATTERN = random.Random(1).randbytes(PERIOD)
SO_COOKIE = 57


def stream(position: int, length: int) -> bytes:
    start = position % PERIOD
    return (PATTERN * (2 + length // PERIOD))[start : start + length]


class End:
    """Each name starts elsewhere in the pattern, so that another connection's bytes show."""

    def __init__(self, sock: socket.socket, name: str) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock = sock
        self.sent = self.received = random.Random(name).randrange(PERIOD)

    def send(self, length: int) -> None:
        self.sock.sendall(stream(self.sent, length))
        self.sent += length

    def check(self, part: bytes) -> None:
        if not part or part != stream(self.received, len(part)):
            sys.exit(f"expected {stream(self.received, 8)!r}, got {part[:8]!r} ({len(part)} bytes)")
        self.received += len(part)

    def receive(self, length: int) -> None:
        end = self.received + length
        while self.received < end:
            self.check(self.sock.recv(min(end - self.received, 1 << 16)))


class Puppet:
    def __init__(self) -> None:
        self.ends: dict[str, End] = {}
        self.listener: socket.socket
        self.traps: list[socket.socket] = []

    def pid(self) -> int:
        return os.getpid()

    def listen(self, port: int, shared: bool = False, host: str = "127.0.0.1") -> None:
        self.listener = socket.create_server((host, port), reuse_port=shared)

    def has_caller(self, seconds: float) -> bool:
        return bool(select.select([self.listener], [], [], seconds)[0])

    def accept(self, name: str) -> None:
        self.ends[name] = End(self.listener.accept()[0], name)

    def connect(self, name: str, port: int, source: int = 0, host: str = "127.0.0.1") -> int:
        """Gives the local port."""
        sock = socket.socket()
        if source:
            sock.bind((host, source))
        sock.connect((host, port))
        self.ends[name] = End(sock, name)
        return int(sock.getsockname()[1])

    def identity(self, name: str) -> list[int]:
        """What any user can learn of a socket from sock_diag: its cookie, inode and port."""
        sock = self.ends[name].sock
        cookie = int.from_bytes(sock.getsockopt(socket.SOL_SOCKET, SO_COOKIE, 8), sys.byteorder)
        return [cookie, os.fstat(sock.fileno()).st_ino, sock.getsockname()[1]]

    def send(self, name: str, length: int) -> None:
        self.ends[name].send(length)

    def receive(self, name: str, length: int, times: int = 1) -> None:
        for _ in range(times):
            self.ends[name].receive(length)

    def ask(self, name: str, length: int, times: int) -> None:
        for _ in range(times):
            self.send(name, length)
            self.receive(name, length)

    def answer(self, name: str, length: int, times: int) -> None:
        for _ in range(times):
            self.receive(name, length)
            self.send(name, length)

    def arrives(self, name: str, seconds: float) -> bool:
        return bool(select.select([self.ends[name].sock], [], [], seconds)[0])

    def receive_end(self, name: str) -> None:
        if part := self.ends[name].sock.recv(100):
            sys.exit(f"expected the end of the stream, got {part!r}")

    def receive_through_child(self, name: str, length: int) -> None:
        """The child has no environment, and so no library."""
        end = self.ends[name]
        head = ["/usr/bin/head", "-c", str(length)]
        part = subprocess.check_output(head, stdin=end.sock.fileno(), env={})
        if len(part) != length:
            sys.exit(f"the child read {len(part)} bytes of {length}")
        end.check(part)

    def close(self, name: str) -> None:
        self.ends.pop(name).sock.close()

    def reset(self, name: str) -> None:
        """Leaves no TIME_WAIT, so the port is free at once."""
        linger = struct.pack("ii", 1, 0)
        self.ends[name].sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.close(name)

    def pass_a_descriptor(self) -> None:
        one, other = socket.socketpair()
        with one, other:
            socket.send_fds(one, [b"x"], [0])

    def compute(self, seconds: float) -> None:
        """Makes no call on any socket."""
        time.sleep(seconds)

    def confine(self, directory: str, uid: int, gid: int) -> None:
        os.chroot(directory)
        os.chdir("/")
        os.setgid(gid)
        os.setuid(uid)

    # A stranger's methods. A name is an abstract Unix socket's, in hexadecimal, with its type.

    def occupy(self, names: list[tuple[str, int]]) -> int:
        """Binds those that are free, and gives their count."""
        before = len(self.traps)
        for name, kind in names:
            sock = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
            with suppress(OSError):
                sock.bind(b"\0" + bytes.fromhex(name))
                self.traps.append(sock)
                sock.listen()
        return len(self.traps) - before

    def pester(self, names: list[tuple[str, int]], seed: int) -> int:
        """Sends each silence, noise and a descriptor. Gives the count of connections made."""
        before, chance = len(self.traps), random.Random(seed)
        for name, kind in names:
            for length in (0, 1, 8, 16, 32, 64, 4096):
                sock = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
                with suppress(OSError), open(os.memfd_create("noise"), "rb") as file:
                    sock.connect(b"\0" + bytes.fromhex(name))
                    self.traps.append(sock)
                    if length:
                        sock.send(chance.randbytes(length))
                        socket.send_fds(sock, [bytes(length)], [file.fileno()])
        return len(self.traps) - before

    def loot(self) -> list[str]:
        """The descriptors, and the pieces of any stream, that have come to the stranger."""
        found = []
        # The list grows meanwhile.
        for sock in self.traps:
            with suppress(OSError):
                while True:
                    self.traps.append(sock.accept()[0])
                    self.traps[-1].setblocking(False)
            with suppress(OSError):
                while any((message := socket.recv_fds(sock, 1 << 16, 16))[:2]):
                    data, descriptors = message[:2]
                    found += [os.readlink(f"/proc/self/fd/{fd}") for fd in descriptors]
                    if any(data[i : i + 16] in PATTERN for i in range(len(data) - 15)):
                        found.append(f"{len(data)} bytes with payload in them")
        return found


def main() -> None:
    puppet = Puppet()
    script = sys.argv[1:]
    for line in script or sys.stdin:
        method, *arguments = json.loads(line)
        result = getattr(puppet, method)(*arguments)
        if not script:
            os.write(0, f"{json.dumps(result)}\n".encode())
    # With no close of the sockets that are still open.
    os._exit(0)


if __name__ == "__main__":
    main()
