"""One end of a WRITE and a READ: transfer.py mooncake|nixl DIRECTORY target|initiator ADDRESS.

The ends meet through files in DIRECTORY, so neither engine looks for a metadata server.
"""

import ctypes
import random
import sys
import time
from pathlib import Path

SIZE = 8 << 20


class Mooncake:
    def __init__(self, _role: str, host: str, memory: int) -> None:
        from mooncake.engine import TransferEngine  # type: ignore[import-not-found]

        self.engine = TransferEngine()
        assert self.engine.initialize(host, "P2PHANDSHAKE", "rdma", "") == 0
        assert self.engine.register_memory(memory, 2 * SIZE) == 0
        self.card = f"{host}:{self.engine.get_rpc_port()}".encode()

    def meet(self, card: bytes) -> None:
        self.peer = card.decode()

    def move(self, operation: str, local: int, remote: int) -> None:
        call = getattr(self.engine, f"transfer_sync_{operation.lower()}")
        assert call(self.peer, local, remote, SIZE) == 0


class Nixl:
    def __init__(self, role: str, _host: str, memory: int) -> None:
        from nixl import nixl_agent  # type: ignore[import-not-found]

        self.agent = nixl_agent(role)
        self.agent.register_memory([(memory, 2 * SIZE, 0, "")], "DRAM")
        self.card: bytes = self.agent.get_agent_metadata()

    def meet(self, card: bytes) -> None:
        self.peer = self.agent.add_remote_agent(card)

    def move(self, operation: str, local: int, remote: int) -> None:
        ends = (self.agent.get_xfer_descs([(at, SIZE, 0)], "DRAM") for at in (local, remote))
        request = self.agent.initialize_xfer(operation, *ends, self.peer)
        state = self.agent.transfer(request)
        while state == "PROC":
            state = self.agent.check_xfer_state(request)
        assert state == "DONE", state
        request.release()


def publish(file: Path, content: bytes) -> None:
    draft = file.with_suffix(".draft")
    draft.write_bytes(content)
    draft.rename(file)


def await_file(file: Path) -> bytes:
    while not file.exists():
        time.sleep(0.01)
    return file.read_bytes()


def main(name: str, directory: str, role: str, host: str) -> None:
    # Each end's own bytes, and then room for its peer's.
    buffer = ctypes.create_string_buffer(random.Random(role).randbytes(SIZE), 2 * SIZE)
    memory = ctypes.addressof(buffer)
    engine = (Mooncake if name == "mooncake" else Nixl)(role, host, memory)
    offer, done = Path(directory, "offer"), Path(directory, "done")
    if role == "target":
        publish(offer, b"%d %s" % (memory, engine.card))
        await_file(done)
    else:
        remote, card = await_file(offer).split(b" ", 1)
        engine.meet(card)
        engine.move("WRITE", memory, int(remote) + SIZE)
        engine.move("READ", memory + SIZE, int(remote))
        publish(done, b"")
    peer = "initiator" if role == "target" else "target"
    assert buffer.raw[SIZE:] == random.Random(peer).randbytes(SIZE), "wrong bytes"
    print(f"the {role} has the right bytes")


if __name__ == "__main__":
    main(*sys.argv[1:])
