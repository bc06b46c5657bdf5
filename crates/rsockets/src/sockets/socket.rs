//! An rsocket's states, and how calls block on it.

use std::ffi::{c_int, c_short};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use softib_abi::{RDMA_OPTION_ID_AFONLY, RDMA_OPTION_ID_REUSEADDR, SocketAddress};

use super::buffers::to_ip;
use super::datagram::Datagrams;
use super::endpoint::Endpoint;
use super::host::HOST;
use super::listener::Listener;
use super::options::{self, RdmaOptions};
use super::stream::{Phase, Stream};
use super::wait::{self, Waker};
use super::{Result, cancel, lock};
use crate::envelope::{as_ipv6, canonical};

/// Longer than a QP retries, so that a close gives up only on a daemon that is stopped.
const CLOSE_PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_BACKLOG: c_int = 4096;

/// An rsocket, with the kernel socket that keeps its options.
pub struct Socket {
    kernel: OwnedFd,
    family: c_int,
    pub is_stream: bool,
    inner: Mutex<Inner>,
}

/// The part of an rsocket that its lock guards.
pub struct Inner {
    pub state: State,
    pub options: RdmaOptions,
    /// Why the last attempt to connect failed. Is reported once.
    connect_error: Option<Errno>,
    sleepers: Vec<Waker>,
}

// SAFETY: its pointers are to verbs objects that it owns, and any thread may use those.
unsafe impl Send for Inner {}

/// What an rsocket has become, with the objects that this takes.
pub enum State {
    Fresh,
    Bound(Endpoint),
    Listening(Listener),
    Stream(Box<Stream>),
    Datagrams(Box<Datagrams>),
    Closed,
}

impl Inner {
    /// The connection, or the error of a call that needs one.
    pub fn stream(&mut self) -> Result<&mut Stream> {
        match &mut self.state {
            State::Stream(stream) => Ok(stream),
            State::Closed => Err(Errno::BADF),
            _ => Err(self.connect_error.take().unwrap_or(Errno::NOTCONN)),
        }
    }

    pub fn datagrams(&mut self) -> Result<&mut Datagrams> {
        if let State::Datagrams(datagrams) = &mut self.state {
            Ok(datagrams)
        } else {
            Err(Errno::BADF)
        }
    }

    /// Takes the pending error, as SO_ERROR does.
    pub fn take_error(&mut self) -> Option<Errno> {
        match &mut self.state {
            State::Stream(stream) => stream.error.take(),
            State::Datagrams(datagrams) => datagrams.error.take(),
            _ => self.connect_error.take(),
        }
    }

    /// The `poll` events that hold now.
    pub fn readiness(&self) -> c_short {
        match &self.state {
            State::Fresh if self.connect_error.is_some() => {
                libc::POLLIN | libc::POLLOUT | libc::POLLHUP | libc::POLLERR
            }
            State::Fresh | State::Bound(_) => libc::POLLOUT | libc::POLLHUP,
            State::Listening(listener) => listener.readiness(),
            State::Stream(stream) => stream.readiness(),
            State::Datagrams(datagrams) => datagrams.readiness(),
            State::Closed => libc::POLLNVAL,
        }
    }

    fn is_connecting(&self) -> bool {
        matches!(&self.state, State::Stream(stream) if stream.phase == Phase::Connecting)
    }

    fn wake(&mut self) {
        for waker in self.sleepers.drain(..) {
            wait::wake(&waker);
        }
    }

    /// Starts to close. True once nothing is left to deliver.
    fn part(&mut self, abruptly: bool) -> bool {
        match &mut self.state {
            State::Stream(stream) => stream.part(abruptly),
            State::Datagrams(datagrams) => datagrams.is_flushed(),
            _ => true,
        }
    }
}

/// Moves a new socket above the open descriptors that directly follow it.
///
/// librspreload opens a descriptor of its own just before, and its `select` goes wrong if ours is
/// the lower. That happens when another thread, such as a listener's, frees one in between.
fn past_open_run(socket: OwnedFd) -> OwnedFd {
    let next = socket.as_raw_fd() + 1;
    match rustix::io::fcntl_dupfd_cloexec(&socket, next) {
        Ok(higher) if higher.as_raw_fd() > next => higher,
        _ => socket,
    }
}

impl Socket {
    /// Makes an rsocket, and joins the fabric if this process has not.
    pub fn open(family: c_int, is_stream: bool, flags: SocketFlags) -> Result<Self> {
        (HOST.attach)()?;
        let kernel_family = match family {
            libc::AF_INET6 => AddressFamily::INET6,
            _ => AddressFamily::INET,
        };
        let (kind, state) = match is_stream {
            true => (SocketType::STREAM, State::Fresh),
            false => (SocketType::DGRAM, State::Datagrams(Datagrams::new()?)),
        };
        let kernel = net::socket_with(kernel_family, kind, flags | SocketFlags::CLOEXEC, None)?;
        let kernel = past_open_run(kernel);
        let inner = Inner {
            state,
            options: RdmaOptions::default(),
            connect_error: None,
            sleepers: Vec::new(),
        };
        Ok(Self { kernel, family, is_stream, inner: Mutex::new(inner) })
    }

    pub fn number(&self) -> RawFd {
        self.kernel.as_raw_fd()
    }

    pub fn kernel(&self) -> BorrowedFd<'_> {
        self.kernel.as_fd()
    }

    /// Brings the state up to date for `action`.
    pub fn with<T>(&self, action: impl FnOnce(&mut Inner) -> T) -> T {
        let mut inner = lock(&self.inner);
        self.progress(&mut inner, false);
        action(&mut inner)
    }

    /// For an action that may change what other threads wait for.
    fn change<T>(&self, action: impl FnOnce(&mut Inner) -> T) -> T {
        self.with(|inner| {
            inner.wake();
            action(inner)
        })
    }

    fn progress(&self, inner: &mut Inner, woken: bool) {
        let changed = match &mut inner.state {
            State::Listening(listener) => listener.progress(|| inner.options.sizes(self.kernel())),
            State::Stream(stream) => stream.progress(woken),
            State::Datagrams(datagrams) => datagrams.progress(self.kernel(), woken),
            State::Fresh | State::Bound(_) | State::Closed => false,
        };
        if let State::Stream(stream) = &inner.state
            && stream.phase == Phase::Broken
            && !stream.has_opened()
        {
            inner.connect_error = stream.error;
            inner.state = State::Fresh;
        }
        if changed {
            inner.wake();
        }
    }

    /// Prepares for a sleep, and adds the descriptors to sleep on.
    pub fn enlist(&self, waker: Option<&Waker>, descriptors: &mut Vec<RawFd>) {
        let mut inner = lock(&self.inner);
        inner.sleepers.extend(waker.cloned());
        match &mut inner.state {
            State::Listening(listener) => listener.watch(descriptors),
            State::Stream(stream) => stream.watch(descriptors),
            State::Datagrams(datagrams) => {
                datagrams.watch(descriptors);
                descriptors.push(self.number());
            }
            State::Fresh | State::Bound(_) | State::Closed => {}
        }
    }

    /// Takes a thread that has slept off the list of sleepers. `woken` says that one of those
    /// descriptors is readable.
    pub fn delist(&self, waker: Option<&Waker>, woken: bool) {
        let mut inner = lock(&self.inner);
        inner.sleepers.retain(|other| !waker.is_some_and(|waker| Arc::ptr_eq(waker, other)));
        if woken {
            self.progress(&mut inner, true);
        }
    }

    /// Repeats `action` while it gives EAGAIN, as far as the flags and the timeout allow.
    pub fn block<T>(
        &self,
        flags: c_int,
        timeout: Timeout,
        mut action: impl FnMut(&mut Inner) -> Result<T>,
    ) -> Result<T> {
        let mut attempt =
            || Some(self.with(&mut action)).filter(|outcome| !matches!(outcome, Err(Errno::AGAIN)));
        if let Some(outcome) = attempt() {
            return outcome;
        }
        if flags & libc::MSG_DONTWAIT != 0 || !self.blocks() {
            return Err(Errno::AGAIN);
        }
        let timeout = sockopt::socket_timeout(&self.kernel, timeout)?;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            match wait::until(&[self], &[], deadline, &mut attempt) {
                Err(Errno::INTR) if deadline.is_none() && wait::restarts() => {}
                outcome => return outcome?.unwrap_or(Err(Errno::AGAIN)),
            }
        }
    }

    pub fn blocks(&self) -> bool {
        rustix::fs::fcntl_getfl(&self.kernel).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
    }

    /// Has a thread make the handshakes, as the kernel would while the program is elsewhere.
    /// Without one they advance in the program's calls.
    fn attend(self: &Arc<Self>) {
        let this = self.clone();
        wait::in_background(move || {
            let goes_on = |inner: &mut Inner| {
                inner.is_connecting() || matches!(inner.state, State::Listening(_))
            };
            let done = || (!this.with(goes_on)).then_some(());
            while matches!(wait::until(&[&this], &[], None, done), Err(Errno::INTR)) {}
        });
    }

    fn new_endpoint(&self) -> Result<Endpoint> {
        let mut endpoint = Endpoint::new()?;
        if sockopt::socket_reuseaddr(&self.kernel)? {
            endpoint.switch(RDMA_OPTION_ID_REUSEADDR, true)?;
        }
        if self.family == libc::AF_INET6 {
            endpoint.switch(RDMA_OPTION_ID_AFONLY, sockopt::ipv6_v6only(&self.kernel)?)?;
        }
        Ok(endpoint)
    }

    fn check_family(&self, address: &SocketAddress) -> Result<()> {
        if c_int::from(address.0.ss_family) == self.family {
            Ok(())
        } else {
            Err(Errno::AFNOSUPPORT)
        }
    }

    /// Does the work of `rbind`.
    pub fn bind(&self, address: &SocketAddress) -> Result<()> {
        self.check_family(address)?;
        self.with(|inner| match inner.state {
            State::Datagrams(_) => net::bind(&self.kernel, &to_ip(address)?),
            State::Fresh => {
                let mut endpoint = self.new_endpoint()?;
                endpoint.bind(address)?;
                inner.state = State::Bound(endpoint);
                Ok(())
            }
            _ => Err(Errno::INVAL),
        })
    }

    /// Does the work of `rlisten`.
    pub fn listen(self: &Arc<Self>, backlog: c_int) -> Result<()> {
        let backlog = if backlog < 0 { LONGEST_BACKLOG } else { backlog.min(LONGEST_BACKLOG) };
        if self.with(|inner| matches!(inner.state, State::Fresh)) {
            self.bind(&SocketAddress::any(self.family))?;
        }
        self.change(|inner| {
            match &mut inner.state {
                State::Bound(endpoint) => endpoint.listen(backlog)?,
                State::Listening(listener) => listener.backlog = backlog as usize,
                State::Datagrams(_) => return Err(Errno::OPNOTSUPP),
                _ => return Err(Errno::INVAL),
            }
            if let Some(endpoint) = take_bound(&mut inner.state) {
                inner.state = State::Listening(Listener::new(endpoint, backlog as usize));
                self.attend();
            }
            Ok(())
        })
    }

    /// Does the work of `raccept`.
    pub fn accept(&self) -> Result<Self> {
        self.block(0, Timeout::Recv, |inner| {
            let listener = match &mut inner.state {
                State::Listening(listener) => listener,
                State::Datagrams(_) => return Err(Errno::OPNOTSUPP),
                _ => return Err(Errno::INVAL),
            };
            if listener.readiness() == 0 {
                return Err(Errno::AGAIN);
            }
            // First, so that the connection stays queued if there is no descriptor for it.
            let socket = Self::open(self.family, true, SocketFlags::empty())?;
            let state = State::Stream(listener.accept()?);
            options::inherit(self.kernel(), socket.kernel());
            socket.with(|new| (new.state, new.options) = (state, inner.options.clone()));
            inner.wake();
            Ok(socket)
        })
    }

    /// Does the work of `rconnect`.
    pub fn connect(self: &Arc<Self>, peer: &SocketAddress) -> Result<()> {
        if !self.is_stream {
            net::connect(&self.kernel, &to_ip(peer)?)?;
            let peer = canonical(to_ip(&self.name(true)?)?);
            return self
                .with(|inner| inner.datagrams().map(|datagrams| datagrams.peer = Some(peer)));
        }
        self.check_family(peer)?;
        self.change(|inner| {
            match inner.state {
                State::Fresh | State::Bound(_) => inner.connect_error.take().map_or(Ok(()), Err)?,
                _ if inner.is_connecting() => return Err(Errno::ALREADY),
                _ => return Err(Errno::ISCONN),
            }
            let mut endpoint =
                take_bound(&mut inner.state).map_or_else(|| self.new_endpoint(), Ok)?;
            endpoint.resolve(peer, &inner.options.route)?;
            let sizes = inner.options.sizes(self.kernel());
            inner.state = State::Stream(Stream::start(endpoint, sizes, None)?);
            Ok(())
        })?;
        let outcome = cancel::holding(Handshake(self), |_| match self.blocks() {
            true => self.block(0, Timeout::Send, |inner| match inner.is_connecting() {
                true => Err(Errno::AGAIN),
                false => inner.stream().map(drop),
            }),
            false => Err(Errno::AGAIN),
        });
        outcome.map_err(|error| if error == Errno::AGAIN { Errno::INPROGRESS } else { error })
    }

    /// Does the work of `rshutdown`.
    pub fn shut_down(&self, reading: bool, writing: bool) -> Result<()> {
        self.change(|inner| {
            match &mut inner.state {
                State::Stream(stream) if stream.phase != Phase::Broken => {
                    stream.shut_down(reading, writing)
                }
                State::Listening(_) if reading => inner.state = State::Fresh,
                State::Listening(_) => {}
                State::Datagrams(_) => return Err(Errno::OPNOTSUPP),
                _ => return Err(Errno::NOTCONN),
            }
            Ok(())
        })
    }

    /// Waits until the peer's memory has all that was sent, as nothing would deliver it later.
    pub fn close(&self) {
        let abruptly = sockopt::socket_linger(&self.kernel) == Ok(Some(Duration::ZERO));
        let deadline = Some(Instant::now() + CLOSE_PATIENCE);
        let parted = || self.with(|inner| inner.part(abruptly)).then_some(());
        while matches!(wait::until(&[self], &[], deadline, parted), Err(Errno::INTR)) {}
        self.change(|inner| inner.state = State::Closed);
    }

    /// One step of closing, which waits for nothing. True if it was the last.
    pub fn try_part(&self) -> bool {
        self.inner.try_lock().is_ok_and(|mut inner| {
            self.progress(&mut inner, false);
            inner.part(false)
        })
    }

    /// This end's address, or the peer's.
    pub fn name(&self, of_peer: bool) -> Result<SocketAddress> {
        if !self.is_stream {
            let name = match of_peer {
                true => net::getpeername(&self.kernel)?.ok_or(Errno::NOTCONN)?,
                false => net::getsockname(&self.kernel)?,
            };
            return Ok(SocketAddr::try_from(name)?.into());
        }
        let address = self.with(|inner| match (&inner.state, of_peer) {
            (State::Stream(stream), true) if stream.has_opened() => Ok(stream.endpoint.remote()),
            (_, true) => Err(Errno::NOTCONN),
            (State::Stream(stream), _) => Ok(stream.endpoint.local()),
            (State::Bound(endpoint) | State::Listening(Listener { endpoint, .. }), _) => {
                Ok(endpoint.local())
            }
            _ => Ok(SocketAddress::any(self.family)),
        })?;
        Ok(to_ip(&address).map_or(address, |address| self.in_own_family(address)))
    }

    /// An IPv6 socket shows an IPv4 peer as mapped.
    pub fn in_own_family(&self, mut address: SocketAddr) -> SocketAddress {
        if self.family == libc::AF_INET6 {
            address.set_ip(as_ipv6(address.ip()).into());
        }
        address.into()
    }
}

/// An attempt to connect, which goes on when its call returns early or is cancelled.
struct Handshake<'a>(&'a Arc<Socket>);

impl Drop for Handshake<'_> {
    fn drop(&mut self) {
        if lock(&self.0.inner).is_connecting() {
            self.0.attend();
        }
    }
}

/// Leaves a bound socket fresh, and any other as it is.
fn take_bound(state: &mut State) -> Option<Endpoint> {
    match std::mem::replace(state, State::Fresh) {
        State::Bound(endpoint) => Some(endpoint),
        other => {
            *state = other;
            None
        }
    }
}
