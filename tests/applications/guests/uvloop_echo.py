"""uvloop_echo.py server PORT, or uvloop_echo.py client PORT ROUNDS SIZE."""

import asyncio
import random
import sys

import uvloop  # type: ignore[import-not-found]

HOST = "127.0.0.1"


async def echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.close()


async def serve(port: int) -> None:
    server = await asyncio.start_server(echo, HOST, port)
    await server.serve_forever()


async def exchange(port: int, rounds: int, size: int) -> None:
    reader, writer = await asyncio.open_connection(HOST, port)
    chance = random.Random(size)
    for index in range(rounds):
        message = chance.randbytes(size)
        writer.write(message)
        if await reader.readexactly(size) != message:
            sys.exit(f"round {index} came back changed")
    writer.write_eof()
    if await reader.read():
        sys.exit("more came back than was sent")
    print(f"echoed {rounds * size}")


if __name__ == "__main__":
    numbers = map(int, sys.argv[2:])
    uvloop.run(serve(*numbers) if sys.argv[1] == "server" else exchange(*numbers))
