//! The SDP sockets of one network namespace.

use std::collections::BTreeMap;
use std::io;
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::event::epoll;
use softib_adapter::control::Failure;
use softib_management::cm::CommId;
use softib_sdp_link::{EndId, EndState, Handle, LINKS, Reason, Region, flag};

use crate::allocation::Indices;
use crate::management::random;

/// A node's name and a device's. An index would not outlast a change of the fabric's link.
pub type AdapterName = (String, String);

/// Each end's adapter, and its connection in that adapter's manager.
pub type Connections = [(usize, CommId); 2];

pub struct Listener {
    pub end: EndId,
    address: SocketAddr,
    dual_stack: bool,
    pub adapter: AdapterName,
}

pub struct Linked {
    /// The active one first.
    pub ends: [EndId; 2],
    pub connections: Vec<(usize, CommId)>,
    /// The number of the QP that carries its messages. The first end is then a proxy.
    pub bridge: Option<u32>,
    /// Whose `accept` the passive end waits for.
    pub listener: Option<EndId>,
    /// How many bytes each side had sent at the last sweep.
    pub sent: [u64; 2],
}

pub struct Namespace {
    pub region: ManuallyDrop<Region>,
    _life_sign: OwnedFd,
    /// Epoll instances to which programs add their connections and their listeners. The kernel
    /// drops an entry with its socket's last descriptor, in whichever process that was.
    registries: [OwnedFd; 2],
    pub clients: Vec<i32>,
    pub offers: BTreeMap<[SocketAddr; 2], (EndId, AdapterName)>,
    pub listeners: Vec<Listener>,
    pub links: BTreeMap<u32, Linked>,
    pub link_indices: Indices,
}

/// What the daemon's own entry in a registry has.
const SENTINEL: u64 = u64::MAX;

impl Drop for Namespace {
    fn drop(&mut self) {
        // SAFETY: the daemon keeps only numbers from a region between calls.
        unsafe { ManuallyDrop::take(&mut self.region).unmap() };
    }
}

impl Namespace {
    pub fn new(sender: OwnedFd, doorbell: OwnedFd) -> io::Result<Self> {
        let registry = || {
            let registry = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            epoll::add(
                &registry,
                &doorbell,
                epoll::EventData::new_u64(SENTINEL),
                epoll::EventFlags::ONESHOT,
            )?;
            io::Result::Ok(registry)
        };
        let (registries, nonce) =
            ([registry()?, registry()?], u64::from(random()) << 32 | u64::from(random()));
        let file = Region::create_file()?;
        let namespace = Self {
            _life_sign: Region::open_life_sign(&file)?,
            region: ManuallyDrop::new(Region::open(nonce, file, sender, doorbell)?),
            registries,
            clients: Vec::new(),
            offers: BTreeMap::new(),
            listeners: Vec::new(),
            links: BTreeMap::new(),
            link_indices: Indices::new("SDP connections", 0..LINKS),
        };
        namespace.open_sockets().map(|_| namespace)
    }

    pub fn descriptors(&self, doorbell: OwnedFd) -> io::Result<Vec<OwnedFd>> {
        let [connections, listeners] = &self.registries;
        Ok(vec![
            self.region.file().as_fd().try_clone_to_owned()?,
            doorbell,
            connections.try_clone()?,
            listeners.try_clone()?,
        ])
    }

    /// The ends whose sockets are open, with their inodes.
    fn registered(registry: &OwnedFd) -> io::Result<BTreeMap<EndId, u64>> {
        let text = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", registry.as_raw_fd()))?;
        let field = |line: &str, name| {
            u64::from_str_radix(line.split_once(name)?.1.split_whitespace().next()?, 16).ok()
        };
        let entries = text
            .lines()
            .filter_map(|line| Some((field(line, "data:")?.into(), field(line, "ino:")?)));
        let mut entries: BTreeMap<_, _> = entries.collect();
        // Otherwise every socket would look closed.
        entries
            .remove(&SENTINEL.into())
            .ok_or_else(|| io::Error::other("this kernel does not list epoll entries"))?;
        Ok(entries)
    }

    pub fn open_sockets(&self) -> io::Result<BTreeMap<EndId, u64>> {
        let mut all = Self::registered(&self.registries[0])?;
        all.append(&mut Self::registered(&self.registries[1])?);
        Ok(all)
    }

    pub fn in_state(&self, id: EndId, state: EndState) -> Result<Handle<'_>, Failure> {
        let handle = self.region.handle(id).filter(|handle| handle.end.state() == state);
        handle.ok_or_else(|| Failure::invalid("the socket has gone back to TCP"))
    }

    /// An offer that waits may be of an earlier connection between the same addresses.
    pub fn is_same_connection(&self, ends: [EndId; 2]) -> bool {
        let cookies = |id| {
            let end = self.in_state(id, EndState::Offered).ok()?.end;
            Some(end.cookies.each_ref().map(|cookie| cookie.load(Relaxed)))
        };
        cookies(ends[0]).is_some_and(|[own, peer]| cookies(ends[1]) == Some([peer, own]))
    }

    pub fn listen(
        &mut self,
        end: EndId,
        dual_stack: bool,
        adapter: AdapterName,
    ) -> Result<(), Failure> {
        let [address, _] = self.in_state(end, EndState::Listening)?.end.addresses();
        self.withdraw_orphans()?;
        self.listeners.push(Listener { end, address, dual_stack, adapter });
        self.publish_ports();
        Ok(())
    }

    /// Gives up the passive end of a link that waits for its accept. False if that has just come.
    pub fn withdraw(&self, linked: &Linked) -> bool {
        let [client, passive] = linked.ends.map(|id| self.region.handle(id));
        let is_withdrawn =
            passive.is_some_and(|it| it.end.change_state(EndState::Unclaimed, EndState::Pinned));
        // If the client was slow, its TCP connection has reached the port's next listener.
        if let Some(client) = client.filter(|_| is_withdrawn && linked.bridge.is_none()) {
            client.return_to_tcp(Reason::PeerLeft);
            let has_sent_nothing = client.try_lock().is_some()
                && client.link().is_some_and(|(link, _)| !link.has_carried_messages());
            if !has_sent_nothing && !client.end.has(flag::TCP_ENDED) {
                client.end.set_flag(flag::BROKEN, true);
                client.stir();
            }
        }
        is_withdrawn
    }

    /// What waits for a listener that has closed must not go to a later connection with its ports.
    fn withdraw_orphans(&self) -> io::Result<()> {
        let waits = |linked: &&Linked| self.in_state(linked.ends[1], EndState::Unclaimed).is_ok();
        let mut waiting = self.links.values().filter(waits).peekable();
        if waiting.peek().is_some() {
            let open = Self::registered(&self.registries[1])?;
            waiting
                .filter(|linked| linked.listener.is_some_and(|it| !open.contains_key(&it)))
                .for_each(|linked| _ = self.withdraw(linked));
        }
        Ok(())
    }

    /// A new end for the connection between a client and a server, which `listener` will accept.
    pub fn await_accept(
        &self,
        listener: EndId,
        [client, server]: [SocketAddr; 2],
    ) -> Result<EndId, Failure> {
        let claims = || self.region.unclaimed(client.port());
        let earlier = || {
            claims().find(|(_, end)| end.is_some_and(|end| end.end.addresses() == [server, client]))
        };
        if earlier().is_some() {
            self.withdraw_orphans()?;
        }
        let has_bytes =
            |end: Handle| end.link().is_some_and(|(link, _)| link.has_carried_messages());
        let free = earlier().or_else(|| claims().find(|(_, end)| end.is_none()));
        let (claim, _) = free.filter(|(_, end)| !end.is_some_and(has_bytes)).ok_or_else(|| {
            Failure::new(
                libc::EADDRNOTAVAIL,
                "an earlier connection from this port is not accepted yet",
            )
        })?;
        let passive = self.region.allocate().ok_or(rustix::io::Errno::NOBUFS)?;
        passive.end.set_addresses([server, client]);
        passive.end.pid.store(
            self.region.handle(listener).map_or(0, |listener| listener.end.pid.load(Relaxed)),
            Relaxed,
        );
        passive.end.set_state(EndState::Offered);
        self.region.tables.header.has_claims.store(1, Release);
        claim.store(passive.id.index + 1, Release);
        Ok(passive.id)
    }

    /// Marks the ports whose clients should start on SDP.
    pub fn publish_ports(&self) {
        let mut ports = [0; 1 << 10];
        for Listener { end, address, .. } in &self.listeners {
            if self
                .in_state(*end, EndState::Listening)
                .is_ok_and(|handle| handle.end.has(flag::WANTS_SDP))
            {
                ports[usize::from(address.port() / 64)] |= 1 << (address.port() % 64);
            }
        }
        self.region
            .tables
            .sdp_ports
            .iter()
            .zip(ports)
            .for_each(|(word, bits)| word.store(bits, Relaxed));
    }

    /// The one that the kernel would choose, if it and all that share its address take SDP.
    pub fn listener(&self, wanted: SocketAddr) -> Result<&Listener, Failure> {
        let open = Self::registered(&self.registries[1])?;
        let accepts = |listener: &&Listener| {
            let (address, same_family) =
                (listener.address.ip(), listener.address.is_ipv4() == wanted.is_ipv4());
            let covers = address == wanted.ip()
                || (address.is_unspecified() && (same_family || listener.dual_stack));
            covers && listener.address.port() == wanted.port() && open.contains_key(&listener.end)
        };
        let mut candidates = self.listeners.iter().filter(accepts);
        let all_listen = candidates
            .clone()
            .all(|listener| self.in_state(listener.end, EndState::Listening).is_ok());
        let best = candidates
            .clone()
            .find(|listener| !listener.address.ip().is_unspecified())
            .or(candidates.next());
        best.filter(|_| all_listen).ok_or_else(|| {
            Failure::new(libc::ECONNREFUSED, "nothing on this fabric listens there for SDP")
        })
    }
}
