"""UCX, libfabric and fio."""

import os

from network import MIB, PORT, Host, Network, converse, expect_text
from proof import (
    REFUSED_FENCE,
    Report,
    debian_version,
    expect_no_errors,
    lone_host,
    roce_pair,
    through_device,
)

UCX_RUNS = {
    "tag_lat": 8,
    "tag_bw": MIB,
    "ucp_put_lat": 8,
    "ucp_put_bw": 65536,
    "ucp_get": 65536,
    "ucp_add": 8,
    "ucp_fadd": 8,
    "ucp_swap": 8,
    "ucp_cswap": 8,
}
UCX_RAN = (
    "`ucx_perftest`'s tag, put, get and atomic tests, on 2 hosts over RoCE,"
    " and on 1 with `UCX_TLS=rc_verbs,ud_verbs`"
)
LIBFABRIC_RAN = (
    "`fi_pingpong -p verbs` with msg, rdm and dgram endpoints, checking the data,"
    " on 1 host and on 2 over RoCE"
)
ITERATIONS = 20


def ucx_perftest(server: Host, client: Host, program: str, known: tuple[str, ...]) -> None:
    line = f"{program} -p {PORT}"
    for test, size in UCX_RUNS.items():
        calling = f"{line} {server.ipv4} -t {test} -s {size} -n {ITERATIONS} -w 1"
        with through_device(client, ITERATIONS * size, server):
            outputs = converse(server, server.verbs(line), client, client.verbs(calling))
        expect_text(outputs[1], "Final:")
        expect_no_errors("".join(outputs), but=known)


def ucx_everywhere(network: Network, program: str, known: tuple[str, ...] = ()) -> None:
    # Debian's takes itself for an MPI rank unless its input is a terminal.
    os.dup2(os.openpty()[1], 0)
    host = lone_host(network)
    # Within a host, UCX prefers shared memory to any adapter.
    ucx_perftest(host, host, f"env UCX_TLS=rc_verbs,ud_verbs {program}", known)
    ucx_perftest(*roce_pair(network), program, known)


def ucx(network: Network) -> Report:
    ucx_everywhere(network, "ucx_perftest", REFUSED_FENCE)
    return Report(debian_version("ucx-utils"), UCX_RAN)


def fi_pingpong(server: Host, client: Host, program: str) -> None:
    for endpoint, size in (("msg", 65536), ("rdm", 64), ("rdm", MIB), ("dgram", 512)):
        line = f"{program} -p verbs -e {endpoint} -c -I {ITERATIONS} -S {size}"
        serving, calling = f"{line} -B {PORT}", f"{line} -P {PORT} {server.ipv4}"
        with through_device(client, 2 * ITERATIONS * size, server):
            converse(server, server.verbs(serving), client, client.verbs(calling))


def libfabric_everywhere(network: Network, program: str) -> None:
    host = lone_host(network)
    fi_pingpong(host, host, program)
    fi_pingpong(*roce_pair(network), program)


def libfabric(network: Network) -> Report:
    libfabric_everywhere(network, "fi_pingpong")
    return Report(debian_version("libfabric-bin"), LIBFABRIC_RAN)


def fio(network: Network) -> Report:
    host = lone_host(network)
    job = f"fio --name=job --ioengine=rdma --port={PORT} --bs=64k --size=10m"
    for verb in ("write", "read", "send"):
        # Its rnr_retry is 0, so the server needs a receive for every block from the start.
        serving = host.verbs(f"{job} --rw=read --iodepth=160")
        calling = host.verbs(f"{job} --rw=write --hostname=127.0.0.1 --verb={verb}")
        with through_device(host, 10 * MIB):
            expect_text(converse(host, serving, host, calling)[1], "err= 0", "io=10.0MiB")
    return Report(debian_version("fio"), "The rdma engine's write, read and send")
