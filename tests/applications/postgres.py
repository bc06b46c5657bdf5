"""PostgreSQL with its clients, with another server and with a standby."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evidence import HOST, PORT, wait_until
from sandbox import Failure, Sandbox, expect

OWNER = "postgres"
# A second server's, so that the two servers have no fabric in common either.
SECOND_OWNER, SECOND_PORT = "daemon", PORT + 1
ROWS, ROW_BYTES = 100_000, 320
FILL = f"SELECT n, repeat(md5(n::text), 10) AS body FROM generate_series(1, {ROWS}) n"
DIGEST = "SELECT md5(string_agg(n || '|' || body, E'\\n' ORDER BY n)) FROM {}"


def rows() -> str:
    """What FILL gives, as psql prints it."""
    return "\n".join(f"{n}|{hashlib.md5(b'%d' % n).hexdigest() * 10}" for n in range(1, ROWS + 1))


def tool(name: str) -> str:
    versions = Path("/usr/lib/postgresql").glob("*/bin/postgres")
    newest = max(versions, key=lambda path: float(path.parts[-3]), default=None)
    if not newest:
        raise Failure("postgresql is not installed; see scripts/test")
    return str(newest.with_name(name))


def call(box: Sandbox, program: str, *arguments: str, port: int = PORT) -> str:
    account = [f"PGUSER={OWNER}", "PGDATABASE=postgres"]
    return box.client("env", *account, tool(program), "-h", HOST, "-p", str(port), *arguments)


def query(box: Sandbox, text: str, port: int = PORT) -> str:
    return call(box, "psql", "-XAtq", "-c", text, port=port).strip()


def expect_rows(box: Sandbox, table: str, port: int) -> None:
    digest = query(box, DIGEST.format(table), port)
    expect(digest == hashlib.md5(rows().encode()).hexdigest(), f"{table} has other rows: {digest}")


@contextmanager
def running(owner: Sandbox, port: int = PORT) -> Iterator[None]:
    """A server on the owner's data, which is made if there is none."""
    data = owner.home / "data"
    if not data.exists():
        options = ["--no-sync", "--auth=trust", "--locale=C", f"--username={OWNER}"]
        owner.run([tool("initdb"), *options, str(data)])
    # With mmap, a server that is killed leaves nothing in /dev/shm.
    settings = ["--fsync=off", "--unix_socket_directories=", "--dynamic_shared_memory_type=mmap"]
    address = ["-h", HOST, "-p", str(port)]
    with owner.server(port, tool("postgres"), "-D", str(data), *address, *settings):
        # It listens before it accepts queries.
        state = data / "postmaster.pid"
        wait_until("the server is ready", lambda: "ready" in state.read_text().split())
        yield


def use_clients(box: Sandbox) -> None:
    call(box, "pgbench", "--initialize")
    box.take_count()

    clients, each = 2, 1000
    call(box, "pgbench", f"-c{clients}", f"-t{each}")
    # The statements of one transaction are longer than this.
    box.prove("pgbench", clients * each * 350)
    books = query(
        box,
        "SELECT count(*), sum(delta) = (SELECT sum(abalance) FROM pgbench_accounts)"
        " FROM pgbench_history",
    )
    expect(books == f"{clients * each}|t", f"transactions|balanced is {books}")

    stored = query(box, "SELECT aid, repeat(md5(aid::text), 10) FROM pgbench_accounts ORDER BY aid")
    expect(stored == rows(), f"the {ROWS:,} rows are not those that were stored")
    box.prove("psql", ROWS * ROW_BYTES)


def one_user(box: Sandbox) -> None:
    with running(box):
        use_clients(box)


def two_users(box: Sandbox) -> None:
    with box.other_user(OWNER) as owner, running(owner):
        use_clients(box)


def foreign_table(box: Sandbox) -> None:
    """postgres_fdw makes an epoll instance for each wait."""
    with (
        box.other_user(OWNER) as owner,
        running(owner),
        box.other_user(SECOND_OWNER) as second,
        running(second, SECOND_PORT),
    ):
        query(box, f"CREATE TABLE texts AS {FILL}")
        query(
            box,
            "CREATE EXTENSION postgres_fdw;"
            "CREATE SERVER first FOREIGN DATA WRAPPER postgres_fdw"
            f" OPTIONS (host '{HOST}', port '{PORT}');"
            f"CREATE USER MAPPING FOR {OWNER} SERVER first OPTIONS (user '{OWNER}');"
            "CREATE FOREIGN TABLE texts (n int, body text) SERVER first",
            SECOND_PORT,
        )
        box.take_count()
        expect_rows(box, "texts", SECOND_PORT)
        box.prove("postgres_fdw", ROWS * ROW_BYTES)


def replicate(box: Sandbox, statement: str) -> None:
    query(box, statement)
    written = query(box, "SELECT pg_current_wal_lsn()")
    replayed = f"SELECT pg_last_wal_replay_lsn() >= '{written}'"
    wait_until("the standby is level", lambda: query(box, replayed, SECOND_PORT) == "t")


def standby(box: Sandbox) -> None:
    with box.other_user(OWNER) as owner, running(owner), box.other_user(SECOND_OWNER) as second:
        data = second.home / "data"
        options = ["--checkpoint=fast", "--no-sync", "--write-recovery-conf"]
        call(second, "pg_basebackup", "-D", str(data), *options)
        box.prove("pg_basebackup", sum(file.stat().st_size for file in data.glob("base/*/*")))

        with running(second, SECOND_PORT):
            state = "SELECT state FROM pg_stat_replication"
            wait_until("the standby streams", lambda: query(box, state) == "streaming")
            # Before a slow standby has read enough to offer SDP, TCP's buffers take megabytes.
            replicate(box, "CREATE TABLE first AS SELECT generate_series(1, 100000)")
            box.take_count()
            replicate(box, f"CREATE TABLE texts AS {FILL}")
            expect_rows(box, "texts", SECOND_PORT)
            box.prove("replication", ROWS * ROW_BYTES)
