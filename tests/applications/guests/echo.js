// echo.js server PORT, or echo.js client PORT ROUNDS SIZE.
"use strict";
const net = require("node:net");

const host = "127.0.0.1";
const [port, rounds, size] = process.argv.slice(3).map(Number);

async function exchange() {
  const socket = net.connect({ host, port, noDelay: true });
  const chunks = socket[Symbol.asyncIterator]();
  for (let round = 0; round < rounds; round++) {
    const message = Buffer.alloc(size, `${round},`);
    socket.write(message);
    let reply = Buffer.alloc(0);
    while (reply.length < size) {
      const { value, done } = await chunks.next();
      if (done) throw new Error(`the stream ended in round ${round}`);
      reply = Buffer.concat([reply, value]);
    }
    if (!reply.equals(message)) throw new Error(`round ${round} came back changed`);
  }
  socket.end();
  if (!(await chunks.next()).done) throw new Error("more came back than was sent");
  console.log(`echoed ${rounds * size}`);
}

if (process.argv[2] === "server") {
  net.createServer({ noDelay: true }, (socket) => socket.pipe(socket)).listen(port, host);
} else {
  exchange();
}
