"""SOFTIB_SDP_MEMORY."""

from network import wait_until
from sandbox import expect
from stage import CLIENT, SERVER, Stage, connect, hang_up, talk

# No connection on SDP can take less than a page of the 1 MiB.
MOST = (1 << 20) // 4096


def keeps_new_connections_on_tcp(stage: Stage) -> None:
    server, client = stage.pair(prefix=["env", "SOFTIB_SDP_MEMORY=1M"])
    names: list[str] = []
    while True:
        names.append(f"number {len(names)}")
        port = connect(server, client, names[-1])
        if not stage.talk_either_way(server, client, names[-1]):
            break
        expect(len(names) <= MOST, f"{len(names)} connections are on SDP")
    print(f"{len(names) - 1} connections moved before one stayed on TCP")

    def explained() -> bool:
        ends = stage.listed(SERVER, port) + stage.listed(CLIENT, port)
        return any(end["transport"] == "tcp" and "memory" in f"{end['reason']}" for end in ends)

    if stage.softib:
        expect(len(names) > 1, "not even the first connection moved")
        wait_until(explained, "status to give memory as the reason")
    for name in names:
        talk(server, client, name, 2)
        hang_up(server, client, name)

    def moves_again() -> bool:
        connect(server, client, "afterwards")
        moved = stage.talk_either_way(server, client, "afterwards")
        hang_up(server, client, "afterwards")
        return moved or not stage.softib

    wait_until(moves_again, "the closed connections' memory to be given back")
