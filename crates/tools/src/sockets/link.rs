//! A test's connection: it counts what passes, and gives up on a silent peer.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

pub const PATIENCE: Duration = Duration::from_secs(60);

/// The most that SDP carries inside a message (BCopy). Longer writes take BZCopy.
pub const BCOPY_LIMIT: usize = 40;

/// What one end measured.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub exchanges: u64,
    /// Read and written in the timed part.
    pub bytes: u64,
    pub calls: u64,
    /// Writes that took at most `BCOPY_LIMIT` bytes, and those that took more.
    pub bcopy_writes: u64,
    pub bzcopy_writes: u64,
    pub seconds: f64,
    pub cpu_seconds: f64,
    /// Read since the connection began.
    pub received_bytes: u64,
    /// What kernel TCP received in that time.
    pub kernel_tcp_bytes: u64,
}

/// A TCP connection, with a tally of its calls and bytes.
pub struct Link {
    pub socket: TcpStream,
    tally: Tally,
    started: (Instant, f64),
    /// Called once in each second in which bytes move.
    on_progress: fn(),
    second: i64,
}

impl Link {
    pub fn new(socket: TcpStream, on_progress: fn()) -> Result<Self> {
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        Ok(Self { socket, tally: Tally::default(), started: now(), on_progress, second: 0 })
    }

    #[cfg(test)]
    pub fn pair() -> [Self; 2] {
        crate::channel::loopback().unwrap().map(|socket| Self::new(socket, || ()).unwrap())
    }

    /// Begins the timed part.
    pub fn start(&mut self) {
        self.tally = Tally { received_bytes: self.tally.received_bytes, ..Tally::default() };
        self.started = now();
    }

    /// Ends the timed part.
    pub fn stop(&self) -> Result<Tally> {
        Ok(Tally {
            seconds: self.started.0.elapsed().as_secs_f64(),
            cpu_seconds: now().1 - self.started.1,
            kernel_tcp_bytes: kernel_tcp_bytes(&self.socket).context("cannot read TCP_INFO")?,
            ..self.tally
        })
    }

    /// One read, which returns 0 at the end of the stream.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let count = self.call(|mut socket| socket.read(buffer))?;
        self.tally.received_bytes += count as u64;
        Ok(count)
    }

    /// One read, of a stream that must go on.
    pub fn read_more(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let count = self.read(buffer)?;
        ensure!(count > 0, "the peer closed the connection");
        Ok(count)
    }

    pub fn write_all(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let count = self.call(|mut socket| socket.write(bytes))?;
            ensure!(count > 0, "write took no bytes");
            self.count_write(count);
            bytes = &bytes[count..];
        }
        Ok(())
    }

    pub fn write_all_vectored(&mut self, mut parts: &mut [IoSlice<'_>]) -> Result<()> {
        while !parts.is_empty() {
            let count = self.call(|mut socket| socket.write_vectored(parts))?;
            ensure!(count > 0, "writev took no bytes");
            self.count_write(count);
            IoSlice::advance_slices(&mut parts, count);
        }
        Ok(())
    }

    /// Ends the stream for the end that wrote last. It waits for the reader to end its own, since a
    /// shutdown would hand the bytes that are still unread to kernel TCP.
    pub fn close_second(&mut self) -> Result<()> {
        self.expect_end()?;
        self.close_output()
    }

    /// Ends the stream for the end that has read the last byte.
    pub fn close_first(&mut self) -> Result<()> {
        self.close_output()?;
        self.expect_end()
    }

    fn close_output(&self) -> Result<()> {
        self.socket.shutdown(Shutdown::Write).context("cannot shut the connection down")
    }

    /// Checks that the stream ends here.
    fn expect_end(&mut self) -> Result<()> {
        let count = self.read(&mut [0]).context("waiting for the end of the stream")?;
        ensure!(count == 0, "bytes arrived after the last one that was sent");
        Ok(())
    }

    fn count_write(&mut self, count: usize) {
        match count {
            ..=BCOPY_LIMIT => self.tally.bcopy_writes += 1,
            _ => self.tally.bzcopy_writes += 1,
        }
    }

    fn call(&mut self, mut call: impl FnMut(&TcpStream) -> io::Result<usize>) -> Result<usize> {
        let count = loop {
            match call(&self.socket) {
                Ok(count) => break count,
                Err(error) => match error.kind() {
                    ErrorKind::Interrupted => {}
                    ErrorKind::WouldBlock => bail!("no progress for {} s", PATIENCE.as_secs()),
                    _ => return Err(error).context("the connection broke"),
                },
            }
        };
        self.tally.calls += u64::from(count > 0);
        self.tally.bytes += count as u64;
        let second = clock_gettime(ClockId::MonotonicCoarse).tv_sec;
        if second != self.second {
            self.second = second;
            (self.on_progress)();
        }
        Ok(count)
    }
}

/// The time, and this process's CPU seconds.
fn now() -> (Instant, f64) {
    let cpu = clock_gettime(ClockId::ProcessCPUTime);
    (Instant::now(), cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9)
}

/// The payload that the kernel has received. It counts the peer's FIN as a byte too.
fn kernel_tcp_bytes(socket: &TcpStream) -> Result<u64> {
    // TIME_WAIT, CLOSE, CLOSE_WAIT, LAST_ACK and CLOSING.
    const AFTER_FIN: [u8; 5] = [6, 7, 8, 9, 11];
    loop {
        // The kernel reads the state before it locks the socket, so a FIN can come in between.
        let (state, count) = tcp_state_and_count(socket)?;
        if tcp_state_and_count(socket)? == (state, count) {
            return Ok(count.saturating_sub(AFTER_FIN.contains(&state).into()));
        }
    }
}

/// `tcpi_state` and `tcpi_bytes_received`, from the kernel itself: a preloaded `getsockopt` could say anything.
#[allow(unsafe_code)] // Neither std nor rustix reads TCP_INFO.
fn tcp_state_and_count(socket: &TcpStream) -> Result<(u8, u64)> {
    // `struct tcp_info` as far as the count, which is at offset 128.
    let mut info = [0u64; 17];
    let mut length = size_of_val(&info) as libc::socklen_t;
    let [fd, level, name] =
        [socket.as_raw_fd(), libc::SOL_TCP, libc::TCP_INFO].map(|it| it as usize);
    let arguments = [fd, level, name, (&raw mut info) as usize, (&raw mut length) as usize];
    // SAFETY: both pointers are to live locals, and the kernel writes at most `length` bytes.
    unsafe { softib_sdp_link::tcp::system_call(libc::SYS_getsockopt, arguments) }?;
    ensure!(length as usize == size_of_val(&info), "this kernel does not count received bytes");
    Ok((info[0].to_ne_bytes()[0], info[16]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_are_counted_by_their_whole_length() {
        let [mut near, _far] = Link::pair();
        for length in [1, 40, 41] {
            near.write_all(&vec![0; length]).unwrap();
        }
        near.write_all_vectored(&mut [IoSlice::new(&[0; 30]); 2]).unwrap();
        assert_eq!((near.tally.bcopy_writes, near.tally.bzcopy_writes), (2, 2));
    }
}
