"""Hosts that middleware can tell apart, and the Debian 13 tree that they can run."""

import ctypes
import os
import socket
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from network import Host, Network, administer, join

TESTS = Path(__file__).resolve().parent.parent
DOCS = TESTS.parent / "docs"
# Where the tree has what tests/software/prepare installed beside it, and these tests.
NEWEST, NEWEST_OPEN_MPI, WHEELS = Path("/opt/newest"), Path("/opt/openmpi"), Path("/opt/wheels")
TESTS_INSIDE = Path("/opt/tests")
NAMESPACES = {"uts": 0x04000000, "ipc": 0x08000000, "mnt": 0x00020000}


def enter_debian13(prepared: Path, *extras: Path) -> None:
    """Makes the tree the read-only root of this mount namespace."""

    def mount(*arguments: str | Path) -> None:
        subprocess.run(["mount", *arguments], check=True)

    tree = prepared / "debian13"
    mount("--bind", "-o", "ro", tree, tree)
    for name in ("proc", "sys", "dev", "tmp"):
        mount("--rbind", f"/{name}", tree / name)
    mount("-t", "tmpfs", "-o", "mode=755", "extras", tree / "opt")
    sources = {TESTS_INSIDE: TESTS, TESTS_INSIDE.parent / "docs": DOCS}
    sources |= {extra: prepared / extra.name for extra in extras}
    for place, source in sources.items():
        mount("--mkdir", "--bind", "-o", "ro", source, tree / place.relative_to("/"))
    subprocess.run(["pivot_root", tree, tree / "mnt"], check=True)
    os.chdir("/")
    administer("umount --lazy /mnt")


def open_namespaces() -> list[int]:
    return [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in NAMESPACES]


@contextmanager
def returning() -> Iterator[None]:
    """Goes back to the present namespaces afterwards."""
    with ExitStack() as stack:
        for namespace in open_namespaces():
            stack.callback(os.close, namespace)
            stack.callback(join, namespace)
        yield


class Machine(Host):
    """A host with a name, a boot id, /sys and shared memory of its own.

    With only a network of their own, MPI and UCX take two hosts for one.
    """

    def __init__(self, softib: Path, directory: Path, ipv4: str, address: str, mtu: int) -> None:
        super().__init__(softib, directory, ipv4, address, mtu)
        with Path("/etc/hosts").open("a") as hosts:
            print(ipv4, self.name, file=hosts)
        boot_id = self.write("boot_id", f"{uuid.uuid4()}\n".encode())
        with super().entered(), returning():
            if ctypes.CDLL(None, use_errno=True).unshare(sum(NAMESPACES.values())) != 0:
                raise OSError(ctypes.get_errno(), f"unshare: {os.strerror(ctypes.get_errno())}")
            socket.sethostname(self.name)
            administer("mount -t sysfs sysfs /sys")
            administer("mount -t tmpfs shm /dev/shm")
            administer(f"mount --bind {boot_id} /proc/sys/kernel/random/boot_id")
            self.namespaces = open_namespaces()

    @contextmanager
    def entered(self) -> Iterator[None]:
        with super().entered(), returning():
            for namespace in self.namespaces:
                join(namespace)
            yield


class Cluster(Network):
    """Machines that know each other's names."""

    kind = Machine

    def __init__(self, softib: Path, directory: Path) -> None:
        super().__init__(softib, directory)
        self.replace("/etc/hosts", "127.0.0.1 localhost\n")

    def replace(self, path: str, text: str) -> None:
        """Covers a file of the system, for the machines that are made after this."""
        cover = self.directory / Path(path).name
        cover.write_text(text)
        cover.chmod(0o755)
        administer(f"mount --bind {cover} {path}")
