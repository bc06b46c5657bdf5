# A server that forks for each connection and echoes it, and clients that check the echo.
# Usage: perl echo.pl server PORT | clients PORT COUNT
use strict;
use warnings;
use IO::Socket::INET;

my ($role, $port, $count) = @ARGV;

sub serve {
    my $listener = IO::Socket::INET->new(LocalAddr => "127.0.0.1:$port", Listen => 16)
        or die "listen: $!";
    $SIG{CHLD} = 'IGNORE';
    while (my $peer = $listener->accept) {
        next if fork // die "fork: $!";
        close $listener;
        my $total = 0;
        while (my $length = sysread($peer, my $data, 65536) // die "read: $!") {
            print {$peer} $data or die "write: $!";
            $total += $length;
        }
        # This follows the client's half-close, and is the last thing that the process does.
        print {$peer} "$total\n";
        exit 0;
    }
    die "accept: $!";
}

sub converse {
    my ($seed) = @_;
    srand $seed;
    my $noise = pack 'N*', map { int rand 2**32 } 1 .. 32768;
    my $peer = IO::Socket::INET->new("127.0.0.1:$port") or die "connect: $!";
    $peer->setsockopt(Socket::IPPROTO_TCP, Socket::TCP_NODELAY, 1);
    my $total = 0;
    for (1 .. 4000) {
        my $sent = substr $noise, rand 65536, 1 + rand 8192;
        print {$peer} $sent or die "write: $!";
        read($peer, my $echo, length $sent) // die "read: $!";
        $echo eq $sent or die "wrong echo after $total bytes";
        $total += length $sent;
    }
    $peer->shutdown(1) or die "shutdown: $!";
    my $rest = join '', <$peer>;
    $rest eq "$total\n" or die "sent $total bytes, and the server counted '$rest'";
    print "echoed $total\n";
}

serve if $role eq 'server';
for my $seed (1 .. $count) {
    next if fork // die "fork: $!";
    converse $seed;
    exit 0;
}
my $failed = 0;
$failed ||= $? while wait > 0;
exit($failed ? 1 : 0);
