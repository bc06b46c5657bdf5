"""Who runs the servers and the clients of benchmark-sdp, on which cores and fabrics."""

import json
import os
import pwd
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from measuring import capture


@dataclass(frozen=True)
class End:
    """A user, and with `softib` that user's fabric."""

    user: pwd.struct_passwd
    home: Path
    cores: list[int]
    softib: Path | None

    def plain(self, *command: str) -> list[str]:
        """As this user, but neither pinned nor under softib."""
        become = []
        if self.user.pw_uid != os.geteuid():
            ids = [f"--reuid={self.user.pw_uid}", f"--regid={self.user.pw_gid}"]
            become = ["setpriv", *ids, "--clear-groups"]
        places = [f"{name}={self.home}" for name in ("HOME", "TMPDIR", "XDG_CACHE_HOME")]
        return [*become, "env", f"--chdir={self.home}", *places, *command]

    def control(self, subcommand: str, *arguments: str) -> list[str]:
        return self.plain(str(self.softib), subcommand, "--fabric", str(self.home), *arguments)

    def __call__(self, *command: str) -> list[str]:
        launched = self.control("sdp", "--", *command) if self.softib else self.plain(*command)
        return ["taskset", "-c", ",".join(map(str, self.cores)), *launched]

    @contextmanager
    def directory(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.home) as name:
            os.chown(name, self.user.pw_uid, -1)
            yield Path(name)


@dataclass(frozen=True)
class Side:
    """Kernel TCP, or SDP."""

    server: End
    client: End

    def on(self, cores: list[int]) -> "Side":
        return Side(replace(self.server, cores=cores), replace(self.client, cores=cores))

    def native(self) -> "Side":
        return Side(replace(self.server, softib=None), replace(self.client, softib=None))

    def daemons(self) -> list[int]:
        ends = (end for end in (self.server, self.client) if end.softib)
        reports = (json.loads(capture(end.control("status", "--json"))) for end in ends)
        return sorted({report["daemon_pid"] for report in reports})


def choose_users(two: bool) -> list[pwd.struct_passwd]:
    """The servers' user first, and the clients' last. Never root, whom PostgreSQL refuses."""
    if os.geteuid() != 0:
        return [pwd.getpwuid(os.geteuid())]
    return [pwd.getpwnam(name) for name in (("daemon", "nobody") if two else ("nobody",))]


@contextmanager
def running_side(binary: Path | None, cores: list[int], two_users: bool) -> Iterator[Side]:
    with ExitStack() as stack:
        # Not $TMPDIR, which may be closed to other users, as the binary's directory may be.
        name = stack.enter_context(tempfile.TemporaryDirectory(prefix="softib-bench-", dir="/tmp"))
        directory, softib = Path(name), None
        directory.chmod(0o755)
        if binary:
            softib = shutil.copyfile(binary, directory / "softib")
            softib.chmod(0o755)
        ends = []
        for user in choose_users(two_users):
            end = End(user, directory / f"of-{user.pw_name}", cores, softib)
            end.home.mkdir(mode=0o700)
            os.chown(end.home, user.pw_uid, -1)
            if softib:
                capture(end.control("up"))
                stack.callback(capture, end.control("down"))
            ends.append(end)
        yield Side(replace(ends[0], cores=cores[:1]), replace(ends[-1], cores=cores[1:]))
