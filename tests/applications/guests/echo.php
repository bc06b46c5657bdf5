<?php
// echo.php streams-server|sockets-server PORT, or echo.php streams|sockets|mixed PORT ROUNDS SIZE.
// The mixed client uses one connection as a stream and as a socket, by turns.

const HOST = "127.0.0.1";
const TURN = 250;

set_error_handler(fn ($level, $message) => throw new ErrorException($message));

function send(mixed $peer, string $data): void
{
    while ($data !== "") {
        $sent = $peer instanceof Socket ? socket_write($peer, $data) : fwrite($peer, $data);
        $data = substr($data, $sent);
    }
}

// Empty at the end of the stream.
function receive(mixed $peer, int $limit): string
{
    [$readers, $none] = [[$peer], null];
    if ($peer instanceof Socket) {
        socket_select($readers, $none, $none, null);
        return socket_read($peer, $limit);
    }
    stream_select($readers, $none, $none, null);
    return fread($peer, $limit);
}

function serve(string $role, int $port): void
{
    if ($role === "sockets-server") {
        $listener = socket_create(AF_INET, SOCK_STREAM, SOL_TCP);
        socket_set_option($listener, SOL_SOCKET, SO_REUSEADDR, 1);
        socket_bind($listener, HOST, $port);
        socket_listen($listener, 1);
    } else {
        $listener = stream_socket_server("tcp://" . HOST . ":$port");
    }
    while (true) {
        $peer = $listener instanceof Socket
            ? socket_accept($listener)
            : stream_socket_accept($listener);
        while (($data = receive($peer, 65536)) !== "") {
            send($peer, $data);
        }
    }
}

// The handles of one connection, which the client takes by turns.
function connect(string $role, int $port): array
{
    if ($role === "sockets") {
        $socket = socket_create(AF_INET, SOCK_STREAM, SOL_TCP);
        socket_connect($socket, HOST, $port);
        return [$socket];
    }
    $stream = stream_socket_client("tcp://" . HOST . ":$port");
    return $role === "mixed" ? [$stream, socket_import_stream($stream)] : [$stream];
}

function exchange(string $role, int $port, int $rounds, int $size): void
{
    $handles = connect($role, $port);
    for ($round = 0; $round < $rounds; $round++) {
        $peer = $handles[intdiv($round, TURN) % count($handles)];
        $message = str_pad("", $size, "$round,");
        send($peer, $message);
        $reply = "";
        while (strlen($reply) < $size && ($data = receive($peer, $size - strlen($reply))) !== "") {
            $reply .= $data;
        }
        if ($reply !== $message) {
            throw new RuntimeException("round $round came back changed");
        }
    }
    echo "echoed ", $rounds * $size, "\n";
}

$numbers = array_map("intval", array_slice($argv, 2));
if (str_ends_with($argv[1], "-server")) {
    serve($argv[1], ...$numbers);
} else {
    exchange($argv[1], ...$numbers);
}
