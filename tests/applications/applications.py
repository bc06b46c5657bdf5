"""The tests, by name."""

from collections.abc import Callable
from functools import partial

import mariadb
import openssh
import postgres
import programs
import runtimes
import web_servers
from sandbox import Sandbox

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
