//! Flow control for UC and UD between hosts, in place of a lossless network's pause frames.
//!
//! A sender puts marks between its packets, and the peer's daemon echoes each once it has emptied
//! its socket that far. A mark is too short to be a RoCE packet, so any other adapter drops it. A
//! host that does not echo is not paced.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::handles::Qpn;

/// How long a sender waits for an echo.
pub const PATIENCE: Duration = Duration::from_millis(250);
/// How often a silent host is asked again, and how long a sender keeps its part of our buffer.
const MEMORY: Duration = Duration::from_secs(1);
/// In packets. The first fits Linux's default buffer.
const FIRST_WINDOW: u16 = 24;
const LEAST_WINDOW: u16 = 4;
/// With more senders than this, each has the least window anyway.
const MOST_SENDERS: usize = 128;

/// Our address and the other host's.
pub type Ends = (IpAddr, IpAddr);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// How many packets went before it.
    sent: u64,
    /// In an echo, how many may follow them; otherwise 0.
    window: u16,
}

impl Mark {
    const MAGIC: [u8; 4] = *b"\xffSIB";

    pub fn emit(self) -> Vec<u8> {
        [&Self::MAGIC[..], &self.sent.to_be_bytes(), &self.window.to_be_bytes()].concat()
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (sent, window) = bytes.strip_prefix(&Self::MAGIC)?.split_first_chunk()?;
        Some(Self {
            sent: u64::from_be_bytes(*sent),
            window: u16::from_be_bytes(window.try_into().ok()?),
        })
    }
}

/// What has gone to one host.
#[derive(Default)]
struct Flow {
    /// Counts of packets: all, those before the last mark, and those before the last echoed one.
    sent: u64,
    marked: u64,
    echoed: u64,
    /// From the last echo.
    window: Option<u16>,
    /// The QPs that wait, and since when.
    waiting: Vec<Qpn>,
    blocked_at: Option<Instant>,
    /// While the host does not echo: when to ask it again.
    silent_until: Option<Instant>,
}

impl Flow {
    fn window(&self) -> u64 {
        self.window.unwrap_or(FIRST_WINDOW).into()
    }

    fn next_mark(&mut self, now: Instant) -> Option<Mark> {
        match self.silent_until {
            Some(until) if now < until => return None,
            Some(_) => self.silent_until = Some(now + MEMORY),
            None if self.sent - self.marked < self.window() / 2 => return None,
            None => {}
        }
        self.marked = self.sent;
        Some(Mark { sent: self.sent, window: 0 })
    }
}

#[derive(Default)]
pub struct Pacing {
    flows: BTreeMap<Ends, Flow>,
    /// The flows that may be due for a mark.
    active: Vec<Ends>,
    /// When each host last sent us one.
    senders: BTreeMap<IpAddr, Instant>,
    /// The QPs that have waited, and may go on.
    pub released: Vec<Qpn>,
}

impl Pacing {
    /// How many packets a QP may send now. If none, it is released by an echo, or else must ask
    /// again after [`PATIENCE`].
    pub fn allowance(&mut self, now: Instant, ends: Ends, qpn: Qpn) -> u32 {
        let flow = self.flows.entry(ends).or_default();
        let room = flow.window().saturating_sub(flow.sent - flow.echoed);
        if flow.silent_until.is_some() {
            return u32::MAX;
        }
        if room > 0 {
            return room as u32;
        }
        if now >= *flow.blocked_at.get_or_insert(now) + PATIENCE {
            flow.silent_until = Some(now);
            self.released.append(&mut flow.waiting);
            return u32::MAX;
        }
        if !flow.waiting.contains(&qpn) {
            flow.waiting.push(qpn);
        }
        0
    }

    pub fn note_sent(&mut self, ends: Ends) {
        self.flows.entry(ends).or_default().sent += 1;
        if self.active.last() != Some(&ends) {
            self.active.push(ends);
        }
    }

    pub fn may_have_marks(&self) -> bool {
        !self.active.is_empty()
    }

    /// A mark to send after the packets that have been noted.
    pub fn poll_mark(&mut self, now: Instant) -> Option<(Ends, Mark)> {
        while let Some(ends) = self.active.pop() {
            if let Some(mark) = self.flows.get_mut(&ends).and_then(|flow| flow.next_mark(now)) {
                return Some((ends, mark));
            }
        }
        None
    }

    /// Gives the echo for a mark. Its senders share a socket that holds `capacity` packets.
    pub fn handle(&mut self, now: Instant, ends: Ends, mark: Mark, capacity: u32) -> Option<Mark> {
        if mark.window == 0 {
            self.senders.retain(|_, last| now < *last + MEMORY);
            if self.senders.len() < MOST_SENDERS {
                self.senders.insert(ends.1, now);
            }
            let window = (capacity as usize / self.senders.len()) as u16;
            return Some(Mark { window: window.max(LEAST_WINDOW), ..mark });
        }
        let flow = self
            .flows
            .get_mut(&ends)
            .filter(|flow| (flow.echoed..=flow.marked).contains(&mark.sent))?;
        (flow.echoed, flow.window) = (mark.sent, Some(mark.window.max(LEAST_WINDOW)));
        (flow.blocked_at, flow.silent_until) = (None, None);
        self.released.append(&mut flow.waiting);
        // A smaller window may be full without a further mark under way.
        self.active.push(ends);
        None
    }

    /// For an address of ours whose socket has gone.
    pub fn forget(&mut self, own: IpAddr) {
        self.flows.retain(|ends, _| ends.0 != own);
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const HOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
    const ENDS: Ends = (HOST, HOST);
    const QP: Qpn = Qpn(7);

    /// Sends all that is allowed, and gives the mark that follows.
    fn fill(sender: &mut Pacing, now: Instant, expected: u32) -> Mark {
        assert_eq!(sender.allowance(now, ENDS, QP), expected);
        (0..expected).for_each(|_| sender.note_sent(ENDS));
        assert_eq!(sender.allowance(now, ENDS, QP), 0);
        Mark::parse(&sender.poll_mark(now).unwrap().1.emit()).unwrap()
    }

    #[test]
    fn an_echo_opens_the_window_to_a_part_of_the_receivers_buffer() {
        let (mut sender, mut receiver, now) =
            (Pacing::default(), Pacing::default(), softib_shm::clock::now());
        let mark = fill(&mut sender, now, 24);
        receiver.handle(now, (HOST, Ipv4Addr::new(127, 0, 0, 2).into()), mark, 100);
        let echo = receiver.handle(now, ENDS, mark, 100).unwrap();
        sender.handle(now, ENDS, Mark { sent: 25, ..echo }, 0);
        assert!(sender.released.is_empty());
        assert_eq!(sender.handle(now, ENDS, echo, 0), None);
        assert_eq!(sender.released, [QP]);
        let mark = fill(&mut sender, now, 50);
        assert_eq!(receiver.handle(now + MEMORY, ENDS, mark, 100).unwrap().window, 100);
    }

    #[test]
    fn a_silent_host_is_not_paced_until_it_echoes() {
        let (mut sender, start) = (Pacing::default(), softib_shm::clock::now());
        fill(&mut sender, start, 24);
        let later = start + PATIENCE;
        assert_eq!(sender.allowance(later, ENDS, QP), u32::MAX);
        let marks = [later, later, later + MEMORY].map(|now| {
            sender.note_sent(ENDS);
            sender.poll_mark(now).map(|(_, mark)| mark.sent)
        });
        assert_eq!(marks, [Some(25), None, Some(27)]);
        sender.handle(later, ENDS, Mark { sent: 27, window: 30 }, 0);
        fill(&mut sender, later + MEMORY, 30);
    }
}
