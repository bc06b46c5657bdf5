"""Puppets under different users, and the witness of where their bytes go."""

import json
import os
import pwd
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from network import administer
from sandbox import NOBODY, PYTHON, TIMEOUT, Failure, Sandbox, expect

# Every Debian system has these.
SERVER, CLIENT, STRANGER = pwd.getpwnam("daemon"), NOBODY, pwd.getpwnam("bin")
TOOLS = Path("/mnt/tools")
PUPPET = [PYTHON, "-BS", str(TOOLS / "puppet.py")]
PORT = 7000
LENGTH, EXCHANGES = 2048, 400
PAYLOAD = 2 * LENGTH * EXCHANGES


class Actor:
    """The test's side of a puppet.py."""

    def __init__(self, channel: socket.socket, process: "subprocess.Popen[bytes]") -> None:
        self.process = process
        channel.settimeout(TIMEOUT)
        self.channel, self.answers, self.doing = channel, channel.makefile(), ""

    def begin(self, method: str, *arguments: object) -> None:
        self.doing = f"{method}{arguments}"[:100]
        self.channel.sendall(f"{json.dumps([method, *arguments])}\n".encode())

    def finish(self) -> Any:
        try:
            line = self.answers.readline()
        except OSError as error:
            raise Failure(f"{self.doing}: {error}") from error
        expect(line, f"{self.doing}: the program has ended")
        return json.loads(line)

    def do(self, method: str, *arguments: object) -> Any:
        self.begin(method, *arguments)
        return self.finish()

    def leave(self) -> None:
        """Has the program exit, and waits until its descriptors are closed."""
        self.channel.shutdown(socket.SHUT_WR)
        expect(self.process.wait(TIMEOUT) == 0, f"exit status {self.process.returncode}")


def becoming(user: pwd.struct_passwd) -> list[str]:
    return ["setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]


def connect(server: Actor, client: Actor, name: str, port: int = PORT) -> int:
    """Gives the client's port."""
    server.begin("accept", name)
    source = client.do("connect", name, port)
    server.finish()
    return int(source)


def talk(server: Actor, client: Actor, name: str, exchanges: int = EXCHANGES) -> None:
    server.begin("answer", name, LENGTH, exchanges)
    client.do("ask", name, LENGTH, exchanges)
    server.finish()


def hang_up(server: Actor, client: Actor, name: str) -> None:
    client.do("close", name)
    server.do("receive_end", name)
    server.do("close", name)


class Stage(Sandbox):
    """Each user has the default fabric, as with no set-up, in a /tmp that goes with the test."""

    def __init__(self, tools: Path, stack: ExitStack) -> None:
        expect(os.getppid() == 1, "a test needs namespaces of its own: use scripts/test")
        administer("mount -t tmpfs -o mode=755 stage /mnt")
        TOOLS.mkdir()
        administer(f"mount --bind {tools} {TOOLS}")
        softib = TOOLS / "softib"
        super().__init__(softib if softib.exists() else None, TOOLS.parent)
        for user in (SERVER, STRANGER):
            self._make(user.pw_name, user)
        self.stack = stack

    def launcher(self, *options: str) -> list[str]:
        return [str(self.softib), "sdp", *options, "--"] if self.softib else []

    def start(self, user: pwd.struct_passwd, prefix: Sequence[str]) -> Actor:
        """Runs a puppet behind `prefix`, until the test ends."""
        ours, theirs = socket.socketpair()
        with theirs:
            started = self._started([*prefix, *PUPPET], user, theirs.fileno())
            actor = Actor(ours, self.stack.enter_context(started)[0])
        actor.do("pid")
        return actor

    def pair(self, *options: str, prefix: Sequence[str] = ()) -> tuple[Actor, Actor]:
        """A server that listens on PORT, and a client of another user."""
        command = [*prefix, *self.launcher(*options)]
        server, client = self.start(SERVER, command), self.start(CLIENT, command)
        server.do("listen", PORT)
        return server, client

    def talk_on_sdp(self, server: Actor, client: Actor, name: str) -> None:
        self.take_count()
        talk(server, client, name)
        self.prove(name, PAYLOAD)

    def talk_either_way(self, server: Actor, client: Actor, name: str) -> bool:
        """Gives whether the bytes stayed off the loopback."""
        self.take_count()
        talk(server, client, name)
        carried = self.take_count()
        expect(self.softib or carried >= PAYLOAD, f"lo carried only {carried:,} bytes")
        return carried < PAYLOAD / 4

    @contextmanager
    def on_tcp(self, what: str, payload: int) -> Iterator[None]:
        self.take_count()
        yield
        carried = self.take_count()
        figures = f"{what}: lo carried {carried:,} bytes for a payload of {payload:,}"
        expect(carried >= payload, f"{figures}, so it left TCP")
        print(figures)

    def softib_says(self, user: pwd.struct_passwd, *arguments: str) -> str:
        return self.run([str(self.softib), *arguments], user)

    def status(self, user: pwd.struct_passwd) -> Any:
        return json.loads(self.softib_says(user, "status", "--json"))

    def listed(self, user: pwd.struct_passwd, port: int) -> list[Any]:
        """What a user's `status` has for the connection whose client has this port."""
        sockets = self.status(user).get("sdp_sockets", [])
        return [
            s for s in sockets if any(f"{s[e]}".endswith(f":{port}") for e in ("local", "peer"))
        ]
