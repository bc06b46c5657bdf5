"""Every test, and what runs in its namespaces: catalogue.py TOOLS DIRECTORY TEST [ARGUMENT...]."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cpython
import mariadb
import openssh
import postgres
import programs
import runtimes
import web_servers
from sandbox import Failure, Sandbox

TESTS: dict[str, Callable[[Sandbox], None]] = {
    "iperf3": programs.iperf3,
    "iperf3-reverse": partial(programs.iperf3, options=("-R",)),
    "iperf3-parallel": partial(programs.iperf3, options=("-P", "4"), streams=4),
    "nuttcp": programs.nuttcp,
    "sockperf": programs.sockperf,
    "redis": programs.redis,
    "nginx": web_servers.nginx,
    "nginx-root": web_servers.nginx_root,
    "nginx-users": web_servers.nginx_users,
    "apache": web_servers.apache,
    "haproxy": web_servers.haproxy,
    "postgresql": postgres.one_user,
    "postgresql-users": postgres.two_users,
    "postgresql-fdw": postgres.foreign_table,
    "postgresql-standby": postgres.standby,
    "mariadb": mariadb.queries,
    "sshd": openssh.copy,
    "perl": runtimes.perl,
    "grpc": runtimes.grpc,
    "php-streams": runtimes.php_streams,
    "php-sockets": runtimes.php_sockets,
    "smol": runtimes.smol,
    "numpy": runtimes.numpy,
    "uvloop": runtimes.uvloop,
    "node": runtimes.node,
    "jvm": runtimes.jvm,
}


def main(tools: str, directory: str, name: str, *arguments: str) -> None:
    box = Sandbox(Path(tools, "softib") if tools else None, Path(directory))
    if name == "cpython":
        cpython.run_part(box, *arguments)
    else:
        TESTS[name](box)
    box.control("down")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (Failure, OSError) as failure:
        sys.exit(str(failure))
