"""sshd, whose connection passes an exec, a child in a chroot under seccomp, and a setuid."""

import hashlib
import subprocess
from pathlib import Path

from evidence import HOST, MIB, PORT, noise
from sandbox import ROOT, Sandbox, expect

LOGIN = "daemon"
SSHD = """
ListenAddress {host}:{port}
HostKey {host_key}
AuthorizedKeysFile {authorized}
AuthenticationMethods publickey
AllowUsers {login}
# The keys lie below /tmp, which everyone can write to.
StrictModes no
PidFile none
"""
SSH = """
Port {port}
User {login}
IdentityFile {key}
IdentitiesOnly yes
UserKnownHostsFile {known}
StrictHostKeyChecking yes
UpdateHostKeys no
BatchMode yes
"""


def make_key(owner: Sandbox) -> tuple[Path, bytes]:
    """The private key's file, and the public key."""
    key = owner.home / "key"
    owner.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", str(key)])
    return key, key.with_suffix(".pub").read_bytes()


def furnish_system(box: Sandbox) -> None:
    """Gives sshd its chroot and an account with a shell, in this test's mount namespace only."""
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
    Path("/run/sshd").mkdir()
    accounts = [line.split(":") for line in Path("/etc/passwd").read_text().splitlines()]
    for account in accounts:
        if account[0] == LOGIN:
            account[5:] = [str(box.directory), "/bin/sh"]
    passwd = box.write("passwd", "".join(f"{':'.join(row)}\n" for row in accounts).encode())
    subprocess.run(["mount", "--bind", passwd, "/etc/passwd"], check=True)


def copy(box: Sandbox) -> None:
    furnish_system(box)
    content = noise(64 * MIB)
    large, digest = box.write("large", content), hashlib.sha256(content).hexdigest()
    with box.other_user(ROOT.pw_name) as root:
        (host_key, host_public), (key, public) = make_key(root), make_key(box)
        authorized = root.write("authorized_keys", public)
        known = box.write("known_hosts", f"[{HOST}]:{PORT} ".encode() + host_public)
        server = SSHD.format(
            host=HOST, port=PORT, host_key=host_key, authorized=authorized, login=LOGIN
        )
        client = SSH.format(port=PORT, login=LOGIN, key=key, known=known)
        ssh = ["ssh", "-F", str(box.write("ssh_config", client.encode())), HOST]
        settings = root.write("sshd_config", server.encode())
        with root.server(PORT, "/usr/sbin/sshd", "-D", "-e", "-f", str(settings)):
            output = box.client("sh", "-c", 'exec "$@" <"$0"', str(large), *ssh, "sha256sum")
            expect(output.split() == [digest, "-"], f"the upload is wrong: {output}")
            box.prove("upload", len(content))

            fetched = box.home / "fetched"
            box.client("sh", "-c", 'exec "$@" >"$0"', str(fetched), *ssh, "-n", "cat", str(large))
            expect(fetched.read_bytes() == content, "the download is wrong")
            box.prove("download", len(content))
