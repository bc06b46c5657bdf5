"""UCX, libfabric and fio."""

from network import MIB, PORT, Host, Network, converse, expect_text
from proof import Report, debian_version, lone_host, through_device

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
UCX_RAN = "`ucx_perftest`'s tag, put, get and atomic tests, with `UCX_TLS=rc_verbs,ud_verbs`"
LIBFABRIC_RAN = "`fi_pingpong -p verbs` with msg, rdm and dgram endpoints, checking the data"
ITERATIONS = 20


def ucx_perftest(host: Host, program: str) -> None:
    line = f"env UCX_TLS=rc_verbs,ud_verbs {program} -p {PORT}"
    for test, size in UCX_RUNS.items():
        calling = f"{line} 127.0.0.1 -t {test} -s {size} -n {ITERATIONS} -w 1"
        with through_device(host, ITERATIONS * size):
            expect_text(converse(host, host.verbs(line), host, host.verbs(calling))[1], "Final:")


def ucx(network: Network) -> Report:
    ucx_perftest(lone_host(network), "ucx_perftest")
    return Report(debian_version("ucx-utils"), UCX_RAN)


def fi_pingpong(host: Host, program: str) -> None:
    for endpoint, size in (("msg", 65536), ("rdm", 64), ("rdm", MIB), ("dgram", 1024)):
        line = f"{program} -p verbs -e {endpoint} -c -I {ITERATIONS} -S {size}"
        serving, calling = f"{line} -B {PORT}", f"{line} -P {PORT} 127.0.0.1"
        with through_device(host, 2 * ITERATIONS * size):
            converse(host, host.verbs(serving), host, host.verbs(calling))


def libfabric(network: Network) -> Report:
    fi_pingpong(lone_host(network), "fi_pingpong")
    return Report(debian_version("libfabric-bin"), LIBFABRIC_RAN)


def fio(network: Network) -> Report:
    host = lone_host(network)
    job = f"fio --name=job --ioengine=rdma --port={PORT} --bs=64k --size=10m"
    for verb in ("write", "read", "send"):
        serving = host.verbs(f"{job} --rw=read --iodepth=16")
        calling = host.verbs(f"{job} --rw=write --hostname=127.0.0.1 --verb={verb}")
        with through_device(host, 10 * MIB):
            expect_text(converse(host, serving, host, calling)[1], "err= 0", "io=10.0MiB")
    return Report(debian_version("fio"), "The rdma engine's write, read and send")
