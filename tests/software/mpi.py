"""Open MPI over UCX, which is held to its verbs transports."""

from network import MIB, Network, crossing, expect_text
from proof import Report, debian_version, lone_host, through_device

RANKS = 4
RAN = "point-to-point, collective and one-sided calls, verified"
# Open MPI takes UCX only for Mellanox's devices, unless it is told to.
MPIRUN = (
    "mpirun --oversubscribe --bind-to none --mca pml ucx --mca osc ucx --mca btl self"
    " --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any"
    " --mca mpi_yield_when_idle 1 -x UCX_TLS=rc_verbs,ud_verbs,self"
)
SSH = b"""#!/bin/sh
[ "$1" = -x ] && shift
host=$1; shift
echo "$*" | socat -t 100 - "TCP:$host:2222"
"""


def expect_ranks(output: str, ranks: int) -> None:
    expect_text(output, *(f"rank {rank} of {ranks} is right" for rank in range(ranks)))


def one_host(network: Network) -> Report:
    host = lone_host(network)
    with through_device(host, 5 * RANKS * MIB):
        output = host.succeed(host.verbs(f"{MPIRUN} -n {RANKS} {host.binary.parent}/ranks"))
    expect_ranks(output, RANKS)
    return Report(debian_version("openmpi-bin"), f"{RANKS} ranks over UCX: {RAN}")


def two_hosts(network: Network) -> Report:
    first, second = network.pair()
    # These two stand in for ssh and its server.
    ssh = first.write("ssh", SSH)
    ssh.chmod(0o755)
    command = f"{MPIRUN} --mca plm_rsh_agent {ssh}".split()
    for host in (first, second):
        command += ["-n", "1", "--host", host.ipv4, *host.verbs(f"{host.binary.parent}/ranks"), ":"]
    first.keep_up()
    sshd = ["socat", "TCP-LISTEN:2222", "EXEC:sh,stderr"]
    with second.serve(sshd, 2222), crossing(first, 8 * MIB), through_device(first, 4 * MIB):
        expect_ranks(first.succeed(command[:-1]), 2)
    return Report(debian_version("openmpi-bin"), f"2 hosts over RoCE: {RAN}")
