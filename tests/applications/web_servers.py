"""Web servers and a proxy, as one user and as root starts them."""

import hashlib
import os
import pwd
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evidence import HOST, MIB, PORT, noise, number, processes, wait_until
from sandbox import FABRIC_NAME, NOBODY, PYTHON, ROOT, Sandbox, expect, tail

WORKER = "www-data"
NGINX = """
daemon off;
{user}
worker_processes 2;
pid {home}/nginx.pid;
error_log {home}/error.log;
events {{}}
http {{
    access_log off;
    sendfile on;
    keepalive_requests 100000000;
    {temporary}
    server {{ listen {host}:{port}; root {pages}; }}
}}
"""
APACHE = """
LoadModule mpm_event_module /usr/lib/apache2/modules/mod_mpm_event.so
LoadModule authz_core_module /usr/lib/apache2/modules/mod_authz_core.so
ServerName {host}
Listen {host}:{port}
User {user}
Group {user}
DefaultRuntimeDir {home}
PidFile {home}/apache.pid
ErrorLog {home}/error.log
DocumentRoot {pages}
StartServers 2
MaxKeepAliveRequests 0
"""
HAPROXY = """
global
    chroot {jail}
    user {user}
    group {user}
    maxconn 100
    nbthread 2
defaults
    mode http
    retries 0
    timeout connect 30s
    timeout client 30s
    timeout server 30s
listen pages
    bind {host}:{port}
    server nginx {host}:{backend}
"""
DOWNLOAD = """
import hashlib, sys, urllib.request
print(hashlib.file_digest(urllib.request.urlopen(sys.argv[1]), "sha256").hexdigest())
"""


def fetch_pages(box: Sandbox) -> None:
    page, large = noise(16384), noise(64 * MIB)
    box.write("page", page)
    box.write("large", large)
    output = box.client("wrk", "-t", "1", "-c", "4", "-d", "2", f"http://{HOST}:{PORT}/page")
    expect("Socket errors" not in output and "Non-2xx" not in output, output)
    box.prove("wrk", int(number(r"(\d+) requests in", output)) * len(page))
    digest = box.client(PYTHON, "-c", DOWNLOAD, f"http://{HOST}:{PORT}/large").strip()
    expect(digest == hashlib.sha256(large).hexdigest(), f"the download is wrong: {digest}")
    box.prove("download", len(large))


def workers_of(master: int, user: str) -> set[int]:
    return set(processes("PPid", master)) & set(processes("Uid", pwd.getpwnam(user).pw_uid))


@contextmanager
def running_nginx(owner: Sandbox, pages: Path, port: int, workers: str = "") -> Iterator[int]:
    """The master's pid. Only root can name a user for the workers."""
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    text = NGINX.format(
        user=f"user {workers} nogroup;" if workers else "",
        home=owner.home,
        pages=pages,
        temporary=" ".join(f"{kind}_temp_path {owner.home}/{kind};" for kind in kinds),
        host=HOST,
        port=port,
    )
    settings = owner.write("nginx.conf", text.encode())
    with owner.server(port, "nginx", "-e", "stderr", "-c", str(settings)) as master:
        user = workers or owner.user.pw_name
        wait_until(f"two workers run as {user}", lambda: len(workers_of(master, user)) == 2)
        yield master
        # The master replaces a worker that crashes, and only this log tells.
        errors = (owner.home / "error.log").read_text()
        expect(not errors, f"nginx logged:\n{tail(errors)}")


def nginx(box: Sandbox) -> None:
    with running_nginx(box, box.directory, PORT):
        fetch_pages(box)


def fabric_files(pids: Iterable[int]) -> set[int]:
    """The inodes of softib's shared memory that these processes can write to."""
    inodes: set[int] = set()
    for pid in pids:
        maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
        inodes.update(
            int(line.split()[4]) for line in maps if " rw" in line and "memfd:softib" in line
        )
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if "memfd:softib" in os.readlink(descriptor):
                    inodes.add(descriptor.stat().st_ino)
    return inodes


def nginx_root(box: Sandbox) -> None:
    """The workers become the clients' user, and must be able to spoil nothing of root's."""
    box.fabric = FABRIC_NAME
    with box.other_user(ROOT.pw_name) as root:
        root.control("up")
        with running_nginx(root, box.directory, PORT, NOBODY.pw_name) as master:
            fetch_pages(box)
            held = fabric_files(workers_of(master, NOBODY.pw_name))
            # Root's daemon maps what the workers give it, and trusts none of that.
            roots = fabric_files([master])
    expect(roots or not box.softib, "found no memfd:softib in the master to compare with")
    expect(not held & roots, f"the workers hold root's memory: inodes {sorted(held & roots)}")
    print(f"memfd:softib files: the master has {len(roots)}, the workers {len(held)} others")


def nginx_users(box: Sandbox) -> None:
    """The master, the workers and the clients are three users."""
    with box.other_user(ROOT.pw_name) as root, running_nginx(root, box.directory, PORT, WORKER):
        fetch_pages(box)


def apache(box: Sandbox) -> None:
    with box.other_user(ROOT.pw_name) as root:
        text = APACHE.format(host=HOST, port=PORT, user=WORKER, home=root.home, pages=box.directory)
        settings = root.write("apache.conf", text.encode())
        with root.server(PORT, "apache2", "-DFOREGROUND", "-f", str(settings)) as master:
            wait_until(f"two workers run as {WORKER}", lambda: len(workers_of(master, WORKER)) >= 2)
            fetch_pages(box)
            # A worker's crash is only a notice.
            log = (root.home / "error.log").read_text()
            expect(not re.search(r":(warn|error|crit|alert|emerg)\]|exit signal", log), tail(log))


def haproxy(box: Sandbox) -> None:
    """The payload passes two connections, and either of them on TCP would fail the proof."""
    user, backend = "haproxy", PORT + 1
    jail = box.directory / "jail"
    jail.mkdir()
    text = HAPROXY.format(jail=jail, user=user, host=HOST, port=PORT, backend=backend)
    with (
        box.other_user(WORKER) as web,
        running_nginx(web, box.directory, backend),
        box.other_user(ROOT.pw_name) as root,
        root.server(PORT, "haproxy", "-db", "-f", str(root.write("proxy", text.encode()))) as pid,
    ):
        uid = pwd.getpwnam(user).pw_uid
        wait_until(f"HAProxy runs as {user}", lambda: pid in processes("Uid", uid))
        expect(jail.samefile(f"/proc/{pid}/root"), "HAProxy is not in its chroot")
        fetch_pages(box)
