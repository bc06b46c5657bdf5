//! smol-echo server PORT, or smol-echo client PORT ROUNDS SIZE. The client prints what came back.

use std::env;
use std::io::{Error, Result};

use smol::io::{AsyncReadExt, AsyncWriteExt};
use smol::net::{TcpListener, TcpStream};

const HOST: &str = "127.0.0.1";

async fn serve(port: u16) -> Result<()> {
    let listener = TcpListener::bind((HOST, port)).await?;
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        smol::spawn(smol::io::copy(stream.clone(), stream)).detach();
    }
}

async fn exchange(port: u16, rounds: usize, size: usize) -> Result<()> {
    // smol's own connect is an inline system call too, and the hooks would never know the socket.
    let mut stream = TcpStream::try_from(std::net::TcpStream::connect((HOST, port))?)?;
    stream.set_nodelay(true)?;
    let mut reply = vec![0; size];
    let mut echoed = 0;
    for round in 0..rounds {
        let message: Vec<u8> = (0..size).map(|at| ((round + at) % 251) as u8).collect();
        stream.write_all(&message).await?;
        stream.read_exact(&mut reply).await?;
        if reply != message {
            return Err(Error::other(format!("round {round} came back changed")));
        }
        echoed += reply.len();
    }
    println!("echoed {echoed}");
    Ok(())
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.as_slice() {
        [role, port] if role == "server" => smol::block_on(serve(port.parse()?))?,
        [role, port, rounds, size] if role == "client" => {
            smol::block_on(exchange(port.parse()?, rounds.parse()?, size.parse()?))?;
        }
        _ => return Err("usage: smol-echo server PORT | client PORT ROUNDS SIZE".into()),
    }
    Ok(())
}
