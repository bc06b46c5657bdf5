"""Either end of an echo. The client talks for each line of input, and checks what returns."""

import ctypes
import random
import socket
import struct
import sys

TCPI_BYTES_RECEIVED = 128


def through_kernel(peer: socket.socket) -> int:
    """libc's own function, which no hook stands in front of, counts only what TCP has carried."""
    info, length = ctypes.create_string_buffer(256), ctypes.byref(ctypes.c_int(256))
    libc = ctypes.CDLL("libc.so.6")
    assert libc.getsockopt(peer.fileno(), socket.SOL_TCP, socket.TCP_INFO, info, length) == 0
    return int(struct.unpack_from("Q", info, TCPI_BYTES_RECEIVED)[0])


role, address = sys.argv[1], ("127.0.0.1", int(sys.argv[2]))
if role == "server":
    listener = socket.create_server(address)
    print("listening")
    peer = listener.accept()[0]
    while received := peer.recv(4096):
        peer.sendall(received)
else:
    peer = socket.create_connection(address)
    for number, _ in enumerate(sys.stdin, 1):
        before = through_kernel(peer)
        for _ in range(1000):
            sent = random.randbytes(100)
            peer.sendall(sent)
            assert peer.recv(100, socket.MSG_WAITALL) == sent
        print(f"{through_kernel(peer) - before} talk {number} done")
