"""grpc_echo.py server PORT, or grpc_echo.py unary|streaming PORT ROUNDS SIZE."""

import random
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc  # type: ignore[import-untyped]

HOST = "127.0.0.1"


def serve(port: int) -> None:
    # With no serializers, messages are bytes, and nothing has to be generated.
    methods = {
        "Unary": grpc.unary_unary_rpc_method_handler(lambda message, _: message),
        "Streaming": grpc.stream_stream_rpc_method_handler(lambda messages, _: messages),
    }
    server = grpc.server(ThreadPoolExecutor(2))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Echo", methods)])
    server.add_insecure_port(f"{HOST}:{port}")
    server.start()
    server.wait_for_termination()


def exchange(role: str, port: int, rounds: int, size: int) -> None:
    chance = random.Random(size)
    messages = [chance.randbytes(size) for _ in range(rounds)]
    with grpc.insecure_channel(f"{HOST}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        unary = channel.unary_unary("/Echo/Unary")
        unary(b"", wait_for_ready=True)
        start = time.monotonic()
        replies: Iterator[bytes]
        if role == "unary":
            replies = map(unary, messages)
        else:
            replies = channel.stream_stream("/Echo/Streaming")(iter(messages))
        if list(replies) != messages:
            sys.exit("the messages came back changed")
        print(f"echoed {rounds * size} in {time.monotonic() - start:.6f} s")


if __name__ == "__main__":
    if sys.argv[1] == "server":
        serve(int(sys.argv[2]))
    else:
        exchange(sys.argv[1], *map(int, sys.argv[2:]))
