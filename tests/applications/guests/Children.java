import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.util.Arrays;
import java.util.Random;
import java.util.concurrent.CompletableFuture;

/**
 * Children server PORT, or Children client PORT ROUNDS SIZE.
 *
 * <p>Both start children while they have one connection that has been busy and one that is new.
 * Java's sockets lack close-on-exec: a child inherits them, and closes them by itself.
 */
public class Children {
    static final InetAddress HOST = InetAddress.getLoopbackAddress();
    static final Random CHANCE = new Random(1);

    static void startChildren() throws Exception {
        for (int index = 0; index < 3; index++) {
            Process child = new ProcessBuilder("echo", "child " + index).start();
            String said = new String(child.getInputStream().readAllBytes());
            if (child.waitFor() != 0 || !said.equals("child " + index + "\n")) {
                throw new IOException("a child said: " + said);
            }
        }
    }

    static void echo(Socket peer) {
        try (peer) {
            peer.setTcpNoDelay(true);
            peer.getInputStream().transferTo(peer.getOutputStream());
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    static void serve(int port) throws Exception {
        try (ServerSocket listener = new ServerSocket(port, 2, HOST)) {
            Socket busy = listener.accept();
            CompletableFuture<Void> echoing = CompletableFuture.runAsync(() -> echo(busy));
            Socket fresh = listener.accept();
            startChildren();
            echo(fresh);
            echoing.join();
        }
    }

    static long exchange(Socket peer, int rounds, int size) throws IOException {
        peer.setTcpNoDelay(true);
        byte[] message = new byte[size];
        for (int round = 0; round < rounds; round++) {
            CHANCE.nextBytes(message);
            peer.getOutputStream().write(message);
            if (!Arrays.equals(peer.getInputStream().readNBytes(size), message)) {
                throw new IOException("round " + round + " came back changed");
            }
        }
        return (long) rounds * size;
    }

    static void call(int port, int rounds, int size) throws Exception {
        try (Socket busy = new Socket(HOST, port)) {
            // Enough to move it, and too little to count.
            exchange(busy, 500, 1);
            try (Socket fresh = new Socket(HOST, port)) {
                startChildren();
                // The server answers on this one only once its own children have gone.
                long echoed = exchange(fresh, rounds / 2, size);
                echoed += exchange(busy, rounds - rounds / 2, size);
                System.out.println("echoed " + echoed);
            }
        }
    }

    public static void main(String[] arguments) throws Exception {
        int port = Integer.parseInt(arguments[1]);
        if (arguments[0].equals("server")) {
            serve(port);
        } else {
            call(port, Integer.parseInt(arguments[2]), Integer.parseInt(arguments[3]));
        }
    }
}
