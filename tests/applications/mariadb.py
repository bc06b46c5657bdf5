"""MariaDB under a user of its own. InnoDB has an io_uring for its files, which no socket enters."""

from evidence import HOST, PORT, expect_io_uring, noise
from sandbox import Sandbox, expect, tail

# The user mysql comes only with the package that holds the system's service.
OWNER = "daemon"
ROWS, ROW_BYTES = 2000, 4000


def run_script(box: Sandbox, statements: list[str]) -> list[str]:
    script = box.write("script.sql", "".join(f"{line};\n" for line in statements).encode())
    client = ["mariadb", "--no-defaults", "-h", HOST, "-P", str(PORT), "-u", "root", "-BN"]
    return box.client("sh", "-c", 'exec "$@" <"$0"', str(script), *client).splitlines()


def queries(box: Sandbox) -> None:
    text = noise(ROWS * ROW_BYTES // 2).hex()
    bodies = [text[at : at + ROW_BYTES] for at in range(0, len(text), ROW_BYTES)]
    with box.other_user(OWNER) as owner:
        settings = [
            "--no-defaults",
            f"--datadir={owner.home}/data",
            "--innodb-log-file-size=16M",
            "--skip-name-resolve",
        ]
        owner.run(["mariadb-install-db", *settings, "--auth-root-authentication-method=normal"])
        address = [f"--bind-address={HOST}", f"--port={PORT}", f"--socket={owner.home}/socket"]
        with owner.server(PORT, "mariadbd", *settings, *address) as pid:
            table = "CREATE TABLE test.texts (n int PRIMARY KEY, body text) ENGINE InnoDB"
            inserts = [f"INSERT test.texts VALUES ({n}, '{body}')" for n, body in enumerate(bodies)]
            output = run_script(box, [table, "BEGIN", *inserts, "COMMIT"])
            expect(not output, tail("\n".join(output)))
            box.prove("inserts", len(text))
            expect_io_uring(pid)

            selects = [f"SELECT body FROM test.texts WHERE n = {n}" for n in range(ROWS)]
            expect(run_script(box, selects) == bodies, "single rows came back changed")
            box.prove("single rows", len(text))

            everything = run_script(box, ["SELECT body FROM test.texts ORDER BY n"])
            expect(everything == bodies, "the table came back changed")
            box.prove("whole table", len(text))
