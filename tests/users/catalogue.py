"""Every test, and what runs in its namespaces: catalogue.py TOOLS DIRECTORY TEST."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import container_exit
import daemon_trouble
import eager
import firewall
import memory_cap
import privileges
import strangers
from sandbox import Failure
from stage import Stage

EAGER, SDP = ("--eager",), ("--mode", "sdp")

TESTS: dict[str, Callable[[Stage], None]] = {
    "two-users": partial(privileges.two_users, options=()),
    "two-users-eager": partial(privileges.two_users, options=EAGER),
    "two-users-sdp": partial(privileges.two_users, options=SDP),
    "private-tmp": privileges.private_tmp,
    "exec-as-user": privileges.exec_as_another_user,
    "chroot-later": privileges.confined_in_mid_connection,
    "chroot-first": privileges.confined_from_the_start,
    "busy-sender": partial(privileges.handover_from_a_busy_sender, as_in_docker=False),
    "busy-sender-docker": partial(privileges.handover_from_a_busy_sender, as_in_docker=True),
    "stranger-binds": partial(strangers.binds_first, options=()),
    "stranger-binds-eager": partial(strangers.binds_first, options=EAGER),
    "stranger-pesters": partial(strangers.pesters, options=()),
    "stranger-pesters-eager": partial(strangers.pesters, options=EAGER),
    "redirect": partial(firewall.redirect, options=()),
    "redirect-eager": partial(firewall.redirect, options=EAGER),
    "redirect-sdp": partial(firewall.redirect, options=SDP),
    "late-drop": firewall.late_drop,
    "eager-restart": eager.restart,
    "eager-reuseport": eager.plain_sibling,
    "daemon-restarted": daemon_trouble.restarted,
    "daemon-stopped": daemon_trouble.stopped,
    "daemon-short-of-descriptors": daemon_trouble.short_of_descriptors,
    "daemon-leaves-room": daemon_trouble.leaves_room_for_passing,
    "memory-cap": memory_cap.keeps_new_connections_on_tcp,
    "container-exit": partial(container_exit.loses_nothing, closes=True),
    "container-exit-unclosed": partial(container_exit.loses_nothing, closes=False),
}

if __name__ == "__main__":
    tools, _, name = sys.argv[1:]
    try:
        with ExitStack() as stack:
            TESTS[name](Stage(Path(tools), stack))
    except (Failure, OSError) as failure:
        sys.exit(str(failure))
