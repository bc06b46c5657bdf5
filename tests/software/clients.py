"""Every test, and what runs in its namespaces: clients.py SOFTIB DIRECTORY TEST."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import isolation
import middleware
import mpi
import newest
import rdma_core
from network import Network
from proof import Report
from sandbox import Failure


class Test(NamedTuple):
    software: str
    run: Callable[[Network], Report]


TESTS = {
    "pyverbs": Test("rdma-core's test suite", rdma_core.pyverbs),
    "late-binding": Test("libibverbs through `dlopen`", rdma_core.late_binding),
    "crate-ibverbs": Test("The `ibverbs` crate", partial(rdma_core.crate, name="ibverbs")),
    "crate-sideway": Test("The `sideway` crate", partial(rdma_core.crate, name="sideway")),
    "ucx": Test("UCX", middleware.ucx),
    "libfabric": Test("libfabric", middleware.libfabric),
    "fio": Test("fio", middleware.fio),
    "mpi": Test("Open MPI", mpi.one_host),
    "mpi-roce": Test("Open MPI", mpi.two_hosts),
    "newest-rdma-core": Test("rdma-core from conda-forge", newest.rdma_core),
    "newest-ucx": Test("UCX from conda-forge", newest.ucx),
    "newest-libfabric": Test("libfabric from conda-forge", newest.libfabric),
    "containers": Test("perftest and `rping`", isolation.containers),
}

if __name__ == "__main__":
    softib, directory, name = sys.argv[1:]
    try:
        print(*TESTS[name].run(Network(Path(softib), Path(directory))), sep=" | ")
    except (Failure, OSError) as failure:
        sys.exit(str(failure))
