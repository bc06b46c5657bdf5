//! Feeds a Hello and then SDP messages to the daemon's side of a real link, while a program reads
//! and writes at the other. Until the stream is reset, each side must get just the other's bytes.

use std::sync::LazyLock;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use rustix::event::{EventfdFlags, eventfd};
use softib_sdp::{BUFFERS, LARGEST_PAYLOAD, WINDOW};
use softib_sdp_link::{Crossing, EndState, Handle, Region, Session, datagram_socket, flag};
use softib_wire::sdp::{Bsdh, Buffers, Hello, HelloAck, mid};

static REGION: LazyLock<Region> = LazyLock::new(|| {
    let doorbell = eventfd(0, EventfdFlags::NONBLOCK).unwrap();
    Region::open(1, Region::create_file().unwrap(), datagram_socket().unwrap(), doorbell).unwrap()
});

/// A prime, so that bytes which are out of place by a page or a ring differ.
const PERIOD: usize = 251;
static PATTERN: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..WINDOW as usize + PERIOD).map(|index| (index % PERIOD) as u8).collect());

/// What both streams hold from `position` on.
fn pattern(position: u64, length: usize) -> &'static [u8] {
    &PATTERN[position as usize % PERIOD..][..length]
}

fn size(input: &mut Unstructured) -> Result<usize> {
    Ok(match input.arbitrary::<u8>()? {
        small @ ..128 => small.into(),
        near @ ..240 => 4096 - usize::from(near % 64),
        _ => input.int_in_range(0..=LARGEST_PAYLOAD)? as usize,
    })
}

fn read(session: &mut Session, most: usize, inline: bool) {
    let readable = session.stream().readable(inline);
    let (mut position, end) = (readable.start, readable.end.min(readable.start + most as u64));
    session.view(position..end, |start, length| {
        // SAFETY: the part is in the ring, and no other thread writes there.
        let bytes = unsafe { std::slice::from_raw_parts(start, length) };
        assert!(bytes == pattern(position, length), "wrong bytes at {position}");
        position += length as u64;
    });
    session.consume_to(end);
}

fn write(session: &mut Session, length: usize, is_urgent: bool) {
    let mut position = session.stream().sent_bytes;
    session.send(length, is_urgent, |start, length| {
        // SAFETY: `send` gives that much room.
        unsafe { start.copy_from(pattern(position, length).as_ptr(), length) };
        position += length as u64;
    });
}

struct Bridge {
    end: Handle<'static>,
    crossing: Crossing,
    /// For each direction: the newest message, and the bytes so far.
    delivered: (u32, u64),
    collected: (u32, u64),
}

impl Bridge {
    /// `None` if the daemon would end the connection.
    fn forge(&mut self, input: &mut Unstructured, is_wild: bool) -> Option<()> {
        let (mid, [flags, bufs, lag]) = input.arbitrary::<(u8, [u8; 3])>().ok()?;
        let mid = if mid < 64 { mid % 16 } else { mid::DATA };
        let body = match mid {
            mid::DATA => pattern(self.delivered.1, size(input).ok()?),
            _ => input.bytes(usize::from(flags >> 4)).ok()?,
        };
        let mut header = Bsdh {
            mid,
            flags,
            bufs: bufs.into(),
            length: (Bsdh::LENGTH + body.len()) as u32,
            mseq: self.delivered.0 + 1,
            mseq_ack: self.collected.0.wrapping_sub((lag / 4).into()),
        };
        if is_wild {
            header = Bsdh { mid, ..Bsdh::from_bytes(input.arbitrary().ok()?) };
        }
        self.crossing.deliver(self.end, &[&header.emit(), body].concat()).ok()?;
        if !matches!(mid, mid::SUSP_COMM | mid::SUSP_COMM_ACK) {
            self.delivered.0 += 1;
            self.delivered.1 += if mid == mid::DATA { body.len() as u64 } else { 0 };
        }
        Some(())
    }

    fn collect(&mut self) {
        self.crossing.collect(self.end, false, |message| {
            let (header, body) = message.split_first_chunk().unwrap();
            let header = Bsdh::from_bytes(*header);
            assert!(header.length as usize == message.len());
            assert!(message.len() <= Crossing::LONGEST_MESSAGE);
            if !matches!(header.mid, mid::SUSP_COMM | mid::SUSP_COMM_ACK) {
                self.collected.0 += 1;
                assert_eq!(header.mseq, self.collected.0);
            }
            if header.mid == mid::DATA {
                assert!(body == pattern(self.collected.1, body.len()), "wrong bytes were sent");
                self.collected.1 += body.len() as u64;
            }
        });
    }

    fn step(&mut self, input: &mut Unstructured) -> Option<()> {
        let control: u8 = input.arbitrary().ok()?;
        let (is_set, end) = (control & 0x80 != 0, self.end);
        match control & 0xf {
            0..6 => return self.forge(input, control >> 4 == 0xf),
            6 => Crossing::interrupt(end),
            7 | 8 => self.collect(),
            9 => end.end.set_flag(flag::URGENT_INLINE, is_set),
            action => {
                let (length, mut guard) = (size(input).ok()?, end.lock().unwrap());
                let session = guard.session.as_mut().filter(|_| !end.end.has(flag::BROKEN))?;
                assert!(session.stream().unread() <= WINDOW.into());
                assert!(session.stream().credits() <= BUFFERS);
                match action {
                    10 | 11 => read(session, length, end.end.has(flag::URGENT_INLINE)),
                    12 | 13 if session.link.is_open() => write(session, length, is_set),
                    14 => session.stream().ask_for_window(length as u32 * BUFFERS),
                    _ if is_set => session.stream().shut_down(),
                    _ => {}
                }
            }
        }
        Some(())
    }
}

fn check_greetings(data: &[u8]) {
    if let Some(hello) = Hello::parse(data) {
        assert_eq!(Hello::parse(&hello.emit()), Some(hello));
        if let (Some(buffers), (source, destination)) = (hello.buffers(), hello.ends()) {
            let again = Hello::new(source, destination, buffers);
            assert_eq!((again.buffers(), again.ends()), (hello.buffers(), hello.ends()));
        }
    }
    if let Some(buffers) = HelloAck::parse(data).and_then(|ack| ack.buffers()) {
        assert_eq!(HelloAck::new(buffers).buffers(), Some(buffers));
    }
}

pub fn check(data: &[u8]) {
    check_greetings(data);
    let mut input = Unstructured::new(data);
    let Ok((count, size)) = input.arbitrary() else { return };
    let Some(peer) = HelloAck::new(Buffers { count, size }).buffers() else { return };

    let (link, ends) = (REGION.link(0).unwrap(), [(); 2].map(|()| REGION.allocate().unwrap()));
    ends[1].end.set_flag(flag::PROXY, true);
    for (side, handle) in ends.iter().enumerate() {
        link.set_up(side, handle.id, peer);
        handle.end.set_link(0, side);
        handle.end.set_state(EndState::Linked);
    }
    link.go_live_if(true);
    let (crossing, delivered, collected) = Default::default();
    let mut bridge = Bridge { end: ends[0], crossing, delivered, collected };
    while !input.is_empty() && bridge.step(&mut input).is_some() {}
    Crossing::finish(ends[0]);
    assert!(ends.into_iter().all(|end| REGION.free(end)), "a lock is still held");
    REGION.clear_link(0).unwrap();
}
