"""Ends that differ in their user, their /tmp or their root directory."""

from network import wait_until
from sandbox import ROOT, expect
from stage import CLIENT, PORT, SERVER, TOOLS, Actor, Stage, becoming, connect, hang_up


def serve_one(stage: Stage, server: Actor, client: Actor, name: str) -> None:
    connect(server, client, name)
    stage.talk_on_sdp(server, client, name)
    hang_up(server, client, name)


def two_users(stage: Stage, options: tuple[str, ...]) -> None:
    server, client = stage.pair(*options)
    port = connect(server, client, "first")
    stage.talk_on_sdp(server, client, "first")
    if stage.softib:
        daemons = {stage.status(user)["daemon_pid"] for user in (SERVER, CLIENT)}
        expect(len(daemons) == 2, "the users share a daemon")
        wait_until(
            lambda: all(
                [each["transport"] for each in stage.listed(user, port)] == ["sdp"]
                for user in (SERVER, CLIENT)
            ),
            "each user's status to have its own end on SDP",
        )
    hang_up(server, client, "first")
    serve_one(stage, server, client, "second")


def private_tmp(stage: Stage) -> None:
    """As under systemd's PrivateTmp and PrivateDevices."""
    script = 'mount -t tmpfs private /tmp && mount -t tmpfs private /dev/shm && exec "$@"'
    private = ["unshare", "--mount", "sh", "-c", script, "sh"]
    home = ["env", "-i", "-C", "/"]
    server = stage.start(ROOT, [*private, *becoming(SERVER), *home, *stage.launcher()])
    server.do("listen", PORT)
    serve_one(stage, server, stage.start(CLIENT, stage.launcher()), "private")


def exec_as_another_user(stage: Stage) -> None:
    """The launcher is root's, and what it has set up must serve the new user too."""
    server = stage.start(ROOT, [*stage.launcher(), *becoming(SERVER)])
    server.do("listen", PORT)
    serve_one(stage, server, stage.start(CLIENT, stage.launcher()), "dropped")


def confine(stage: Stage, actor: Actor) -> None:
    """The new root is empty: it has no /proc, /dev or /tmp."""
    jail = stage.directory / "jail"
    jail.mkdir()
    actor.do("confine", str(jail), SERVER.pw_uid, SERVER.pw_gid)


def confined_in_mid_connection(stage: Stage) -> None:
    server, client = stage.start(ROOT, stage.launcher()), stage.start(CLIENT, stage.launcher())
    server.do("listen", PORT)
    connect(server, client, "login")
    stage.talk_on_sdp(server, client, "login")
    client.do("send", "login", 6)
    confine(stage, server)
    client.do("send", "login", 6)
    server.do("receive", "login", 12)
    stage.talk_on_sdp(server, client, "login")
    hang_up(server, client, "login")
    serve_one(stage, server, client, "later")


def confined_from_the_start(stage: Stage) -> None:
    """Before its first socket, and then in either role."""
    inside, outside = stage.start(ROOT, stage.launcher()), stage.start(CLIENT, stage.launcher())
    confine(stage, inside)
    inside.do("listen", PORT)
    serve_one(stage, inside, outside, "inwards")
    outside.do("listen", PORT + 1)
    connect(outside, inside, "outwards", PORT + 1)
    stage.talk_on_sdp(outside, inside, "outwards")


def handover_from_a_busy_sender(stage: Stage, as_in_docker: bool) -> None:
    """The sender stays away from its socket for longer than the test waits."""
    server, client = stage.pair(prefix=[str(TOOLS / "as_in_docker")] if as_in_docker else [])
    connect(server, client, "handed")
    stage.talk_on_sdp(server, client, "handed")
    with stage.on_tcp("unread", 50_000):
        client.do("send", "handed", 50_000)
        client.begin("compute", 3600)
        server.do("receive_through_child", "handed", 50_000)
