"""Containers that share only the directory of a fabric that was started outside them."""

import os
import shlex

from network import PORT, Host, Network, wait_until
from proof import Report, debian_version, lone_host, through_device
from sandbox import NOBODY, ROOT

SIZE, COUNT = 1 << 20, 20


def contained(outside: Host, line: str) -> list[str]:
    """A command with pid, mount and IPC namespaces, and a /tmp and /dev/shm, of its own."""
    setup = [
        "mount -t tmpfs container /mnt",
        f"cp {outside.binary} /mnt/softib",
        "mkdir /mnt/fabric",
        f"mount --bind {outside.fabric} /mnt/fabric",
        "cd /",
        *(f"mount -t tmpfs container {place}" for place in ("/tmp", "/dev/shm", "/run")),
        f"exec setpriv --reuid {NOBODY.pw_uid} --regid {NOBODY.pw_gid} --clear-groups"
        f" env -i PATH={shlex.quote(os.environ['PATH'])} HOME=/tmp"
        f" /mnt/softib run --fabric /mnt/fabric {line}",
    ]
    namespaces = ["--pid", "--mount-proc", "--ipc", "--kill-child"]
    return ["unshare", *namespaces, "sh", "-ec", "\n".join(setup)]


def containers(network: Network) -> Report:
    outside = lone_host(network)
    # Their networks carry only perftest's set-up exchange.
    first, second = network.pair()
    runs = [
        (f"ib_{verb}_bw -F -s {SIZE} -n {COUNT} -p {PORT}", "", first.ipv4, SIZE * COUNT)
        for verb in ("send", "write", "read")
    ]
    runs.append(
        (f"rping -V -C {COUNT} -S 60000 -a {first.ipv4} -p {PORT}", "-s", "-c", 2 * 60000 * COUNT)
    )
    for line, serve, call, payload in runs:
        serving = contained(outside, f"--node a --addr {first.ipv4} -- {line} {serve}")
        calling = contained(outside, f"--node b --addr {second.ipv4} -- {line} {call}")
        with through_device(outside, payload), first.start(serving, user=ROOT) as server:
            wait_until(
                lambda: (
                    first.listens(PORT)
                    or outside.listens(PORT)
                    or server.process.poll() is not None
                ),
                "a listener",
            )
            with second.start(calling, user=ROOT) as client:
                client.finish()
            server.finish()
    ran = "Two containers (pid, mount, IPC and network namespaces) that share a fabric's directory"
    return Report(debian_version("perftest"), ran)
