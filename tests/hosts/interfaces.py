"""What RoCE takes from the IP stack: routes, and the state of its interface."""

import re

from endpoint import connected, stream
from mishaps import wait_until_asleep
from network import Host, Network, administer, expect_text, wait_until
from sandbox import expect
from stock import pingpong


def router(network: Network) -> None:
    """The pingpongs ask for a hop limit of 1."""
    (server, client), between = network.pair(), network.host()
    with between.entered():
        administer("sysctl net.ipv4.ip_forward=1 net.ipv4.conf.all.send_redirects=0")
        administer("sysctl net.ipv4.conf.eth0.send_redirects=0")
    for host, other in ((server, client), (client, server)):
        administer(f"ip -n {host.name} route add {other.address} via {between.address}")
    for kind in ("rc", "ud"):
        pingpong(server, client, kind, 1000)
    expect(between.counter("Ip", "ForwDatagrams") >= 800, "the packets went round the router")


def default_gid(network: Network, ipv6: bool = False) -> None:
    """GID 0 reaches other hosts, also if their nodes have the same name."""
    server, client = hosts = network.pair(ipv6=ipv6)
    for host in hosts:
        host.options += ["--node", "twin"]
    guids = {host.succeed(host.verbs("ibv_devices")) for host in hosts}
    expect(len(guids) == 2, f"both have {guids}")
    for kind in ("rc", "uc", "ud"):
        pingpong(server, client, kind, 1000, "-g 0")


def no_route(network: Network) -> None:
    """The hosts meet over TCP, but the client's RoCE address is on a network of its own."""
    server, client = network.pair()
    administer(f"ip -n {client.name} address add 198.51.100.1/24 dev eth0")
    client.options = ["--link", "roce", "--addr", "198.51.100.1"]
    server.options.append("--check")
    for kind, verb in (("rc", "ibv_modify_qp"), ("ud", "ibv_create_ah")):
        line = f"ibv_{kind}_pingpong -g 1"
        with server.serve(server.verbs(line)) as program:
            client.refuse(client.verbs(f"{line} {server.ipv4}"))
            wait_until(lambda: program.process.poll() is not None, "the server to end")
            cause = f"{server.address} has no route to 198.51.100.1"
            expect_text(program.output(), f"{verb} failed with ENETUNREACH", cause)


def port_shows(host: Host, pattern: str) -> bool:
    return bool(re.search(pattern, host.succeed(host.verbs("ibv_devinfo"))))


def down_and_up(network: Network) -> None:
    host, peer = network.pair()
    inside, address = f"ip -n {host.name}", f"{host.address}/24 dev eth0"
    outages = [
        (f"{inside} link set eth0 down", f"{inside} link set eth0 up"),
        (f"ip link set {host.name} down", f"ip link set {host.name} up"),
        (f"{inside} address delete {address}", f"{inside} address add {address}"),
    ]
    with host.start(host.verbs("stdbuf -oL ibv_asyncwatch")) as watcher:
        wait_until(watcher.output, "the watcher")
        expected: list[str] = []
        # The connection outlives each outage.
        with connected(host, peer, timeout=18) as (sender, receiver):
            for down, up in outages:
                for change, event, state in ((down, "ERR", "DOWN"), (up, "ACTIVE", "ACTIVE")):
                    administer(change)
                    expected.append(f"IBV_EVENT_PORT_{event}")
                    wait_until(
                        lambda: re.findall(r"IBV_EVENT_\w+", watcher.output()) == expected,
                        f"{expected[-1]} after {change}",
                    )
                    expect(port_shows(host, f"PORT_{state}"), f"not {state} after {change}")
                stream(sender, receiver, 4)

        administer(f"{inside} link set eth0 mtu 9000")
        wait_until(lambda: port_shows(host, r"active_mtu:\s+4096"), "the new MTU")
        wait_until_asleep(host)


def down_from_the_start(network: Network) -> None:
    host = network.host()
    administer(f"ip -n {host.name} link set eth0 down")
    expect(port_shows(host, "PORT_DOWN"), "the port is up")
    host.options = ["--link", "roce", "--node", host.address]
    expect(port_shows(host, "PORT_ACTIVE"), "the port stays down without its address")
