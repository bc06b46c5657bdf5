"""perftest, with its default sizes and counts."""

from network import Host, Network, converse, crossing, expect_text
from proof import Report, debian_version, lone_host, roce_pair, through_device

# The least that each moves.
PAYLOADS = {
    "ib_send_bw": 1000 * 65536,
    "ib_write_bw": 5000 * 65536,
    "ib_read_bw": 1000 * 65536,
    "ib_atomic_bw": 1000 * 8,
    "ib_send_lat": 1000 * 2,
    "ib_write_lat": 1000 * 2,
    "ib_read_lat": 1000 * 2,
    "ib_atomic_lat": 1000 * 8,
}
RAN = "The eight bandwidth and latency tests"


def measure(server: Host, client: Host, program: str, options: str = "") -> None:
    line = f"{program} {options}"
    serving, calling = server.verbs(line), client.verbs(f"{line} {server.ipv4}")
    with through_device(client, PAYLOADS[program], server):
        expect_text(converse(server, serving, client, calling)[1], "#iterations")


def one_host(network: Network) -> Report:
    host = lone_host(network)
    for program in PAYLOADS:
        measure(host, host, program)
    for options in ("-R", "-c UC", "-c XRC"):
        measure(host, host, "ib_write_bw", options)
    measure(host, host, "ib_send_lat", "-c UD")
    return Report(debian_version("perftest"), f"{RAN}; also rdma_cm, UC, UD and XRC")


def two_hosts(network: Network) -> Report:
    server, client = roce_pair(network)
    for program, payload in PAYLOADS.items():
        with crossing(client, payload):
            measure(server, client, program)
    measure(server, client, "ib_send_lat", "-R")
    for program in ("ib_send_bw", "ib_read_bw", "ib_atomic_lat"):
        measure(server, client, program, "-c XRC")
    ran = f"2 hosts over RoCE: {RAN.lower()}; also rdma_cm and XRC"
    return Report(debian_version("perftest"), ran)
