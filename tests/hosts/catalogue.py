"""Every test, and what runs in its namespaces: catalogue.py TOOLS DIRECTORY TEST."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import bad_packets
import captures
import interfaces
import mishaps
import reliability
import settings
import stock
import streams
from network import Network
from sandbox import Failure

TESTS: dict[str, Callable[[Network], None]] = {
    "pingpong": stock.pingpongs,
    "pingpong-ipv6": partial(stock.pingpongs, ipv6=True),
    "perftest": stock.perftests,
    "perftest-ipv6": partial(stock.perftests, ipv6=True),
    "rdmacm": stock.rdmacm,
    "rdmacm-ipv6": partial(stock.rdmacm, ipv6=True),
    "multicast": stock.multicast,
    "multicast-ipv6": partial(stock.multicast, ipv6=True),
    "many-qps": stock.many_qps,
    "many-senders": stock.many_senders,
    "unreliable-burst": stock.unreliable_burst,
    "no-offloads": stock.no_offloads,
    "mtu": stock.mtu,
    "router": interfaces.router,
    "default-gid": interfaces.default_gid,
    "default-gid-ipv6": partial(interfaces.default_gid, ipv6=True),
    "no-route": interfaces.no_route,
    "interface-down": interfaces.down_and_up,
    "interface-down-at-start": interfaces.down_from_the_start,
    "faults-stream": reliability.stream_under_faults,
    "faults-read": reliability.reads_under_faults,
    "faults-atomic": reliability.atomics_under_faults,
    "psn-wrap": reliability.psn_wrap,
    "cut-link": reliability.cut_link,
    "bad-packets": bad_packets.each_is_counted,
    "busy-port": settings.busy_port,
    "wrong-faults": settings.wrong_faults,
    "inheritance": settings.inheritance,
    "capture-any": partial(captures.local, link=None),
    "capture-ib": partial(captures.local, link="ib"),
    "capture-roce": partial(captures.local, link="roce"),
    "capture-hosts": captures.between_hosts,
    "capture-hosts-ipv6": partial(captures.between_hosts, ipv6=True),
    "capture-killed": captures.killed,
    "sdp-iperf3": streams.iperf3,
    "sdp-framed": streams.framed,
    "sdp-framed-ipv6": partial(streams.framed, ipv6=True),
    "sdp-preload": streams.bare_preload,
    "sdp-capture-local": streams.local_capture,
    "sdp-capture-hosts": streams.capture_between_hosts,
    "sdp-crowd": mishaps.crowd,
    "sdp-full-backlog": mishaps.full_backlog,
    "sdp-slow-link": mishaps.slow_link,
    "sdp-early-fin": mishaps.early_fin,
    "sdp-cut-link": mishaps.cut_link,
    "sdp-closed-unread": mishaps.closed_unread,
    "sdp-dead-daemon": mishaps.dead_daemon,
    "sdp-dead-host": mishaps.dead_host,
    "sdp-down-unsent": mishaps.down_with_bytes_unsent,
    "sdp-down-connected": mishaps.down_while_connected,
    "sdp-restart": mishaps.restart,
    "sdp-never-accepted": mishaps.never_accepted,
    "sdp-idle-memory": mishaps.idle_memory,
    "sdp-second-attempt": mishaps.second_attempt,
    "sdp-listener-without-address": mishaps.listener_without_address,
    "sdp-second-address": mishaps.second_address,
}

if __name__ == "__main__":
    tools, directory, name = sys.argv[1:]
    try:
        TESTS[name](Network(Path(tools, "softib"), Path(directory)))
    except (Failure, OSError) as failure:
        sys.exit(str(failure))
