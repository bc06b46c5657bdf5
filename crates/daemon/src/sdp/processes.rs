//! The processes under libsdp, and what they say on their channels.

use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustc_hash::FxHashSet;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use softib_control::{self as control, SdpMessage, SdpProcess, SdpSocket, Tally};
use softib_sdp_link::{Counter, EndPage, Ledger, Reason, Totals, tcp, waker};
use softib_shm::Sealed;

use super::Family;
use super::kept::{Kept, Knocker};
use super::report::KEPT_EVENTS;
use crate::registry::Registry;
use crate::timers::Timer;

/// From one process in one turn, so that the others get theirs.
const MESSAGES_PER_TURN: usize = 64;
/// Anybody can knock, so knocks are answered no more often than this.
const KNOCK_PERIOD: Duration = Duration::from_micros(200);

pub struct Process {
    channel: OwnedFd,
    /// Its waker, which is also our way into its network namespace.
    pub knocker: Knocker,
    pub ledger: Sealed<Ledger>,
    /// Zero outside our pid namespace.
    pub pid: i32,
    pub details: SdpProcess,
    pub family: Family,
    /// The serials of those that it holds.
    pub links: FxHashSet<u64>,
    pub is_knocked: bool,
}

impl Process {
    pub fn tally(&self) -> Tally {
        let mut totals = Totals::default();
        totals.include_process(&self.ledger);
        Tally {
            messages: totals
                .counter(Counter::Data)
                .saturating_add(totals.counter(Counter::PostRecv)),
            requested_bytes: totals.counter(Counter::TxBytes),
            served_bytes: totals.counter(Counter::RxBytes),
        }
    }
}

impl Registry {
    /// `files` are its channel, its ledger and its waker. If this fails, it sees the first close.
    pub fn join_sdp(
        &mut self,
        family: &Family,
        details: SdpProcess,
        files: Vec<OwnedFd>,
    ) -> std::io::Result<()> {
        let [channel, ledger, knocked] = files.try_into().map_err(|_| Errno::MFILE)?;
        let sdp = &mut self.sdp;
        sdp.last_process += 1;
        let id = sdp.last_process;
        let process = Process {
            pid: control::peer_credentials(&channel)?.pid,
            channel,
            knocker: Knocker(Rc::new(knocked)),
            ledger: Sealed::map(ledger)?,
            details,
            family: family.clone(),
            links: FxHashSet::default(),
            is_knocked: false,
        };
        let data = |kind| epoll::EventData::new_u64(id << 1 | kind);
        let once = epoll::EventFlags::IN | epoll::EventFlags::ONESHOT;
        epoll::add(&sdp.epoll, &*process.knocker.0, data(1), once)?;
        epoll::add(&sdp.epoll, &process.channel, data(0), epoll::EventFlags::IN)?;
        sdp.processes.insert(id, process);
        sdp.publish_limits();
        Ok(())
    }

    /// Takes what the processes have said.
    pub fn serve_sdp(&mut self) {
        let mut events = Vec::with_capacity(64);
        let room = rustix::buffer::spare_capacity(&mut events);
        let _ = epoll::wait(&self.sdp.epoll, room, Some(&Timespec::default()));
        for token in events.iter().map(|event: &epoll::Event| event.data.u64()) {
            if token & 1 == 0 {
                self.read_channel(token >> 1);
            } else if let Some(process) = self.sdp.processes.get_mut(&(token >> 1)) {
                process.is_knocked = true;
                self.timers.set(Timer::SdpKnocks, KNOCK_PERIOD);
            }
        }
    }

    /// For peers that wait for a recall.
    pub fn answer_sdp_knocks(&mut self) {
        let mut serials = Vec::new();
        for (id, process) in &mut self.sdp.processes {
            if std::mem::take(&mut process.is_knocked) {
                let waker = &*process.knocker.0;
                (0..MESSAGES_PER_TURN).map_while(|_| waker::take_key(waker)).for_each(drop);
                let once = epoll::EventFlags::IN | epoll::EventFlags::ONESHOT;
                let _ = epoll::modify(
                    &self.sdp.epoll,
                    waker,
                    epoll::EventData::new_u64(id << 1 | 1),
                    once,
                );
                serials.extend(&process.links);
            }
        }
        serials.into_iter().for_each(|serial| self.tend(serial));
    }

    fn read_channel(&mut self, id: u64) {
        let mut count = 0;
        while count < MESSAGES_PER_TURN {
            let Some(process) = self.sdp.processes.get(&id) else { return };
            match control::receive_now(&process.channel, &mut self.sdp.scratch) {
                Ok(message) => drop(self.handle_sdp(id, message.body, message.descriptors)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => return self.remove_process(id),
            }
            count += 1;
        }
        if let Some(process) = self.sdp.processes.get(&id) {
            process.ledger.add_handled(count as u32);
        }
    }

    fn handle_sdp(&mut self, id: u64, message: SdpMessage, mut files: Vec<OwnedFd>) -> Option<()> {
        let process = self.sdp.processes.get_mut(&id)?;
        let serial = match message {
            SdpMessage::Route(peer) => {
                let family = process.family.clone();
                let source = self.source_towards(&family, peer);
                return control::send_now(files.pop()?, &source, &[]).ok();
            }
            SdpMessage::Linked(serial, socket) => return self.keep(id, serial, socket, files),
            SdpMessage::Ring(serial) => {
                let qpn = self.sdp.kept.get(&serial)?.bridge;
                qpn.inspect(|qpn| self.touch(*qpn));
                return qpn.is_none().then(|| self.tend(serial));
            }
            SdpMessage::Fetch(serial) => {
                let ([answers, proof], kept) =
                    (<[_; 2]>::try_from(files).ok()?, self.sdp.kept.get(&serial)?);
                let file = kept
                    .file
                    .as_ref()
                    .filter(|_| tcp::cookie(proof.as_raw_fd()) == Some(kept.socket.cookie))?;
                return control::send_now(answers, &None::<()>, &[file.as_fd()]).ok();
            }
            SdpMessage::Holds(serial) => {
                let kept = self.sdp.kept.get_mut(&serial)?;
                kept.holders.extend(process.links.insert(serial).then_some(id));
                serial
            }
            SdpMessage::Released(serial) => {
                process.links.remove(&serial);
                self.sdp.kept.get_mut(&serial)?.lose_holder(id);
                serial
            }
            SdpMessage::Lend(serial) => {
                self.sdp.publish_limits();
                let kept = self.sdp.kept.get_mut(&serial)?;
                kept.take_loan(files.pop());
                // Loans that were under way would take the last descriptors, and the next be lost.
                if self.sdp.board.lacks_descriptors.load(Relaxed) != 0 {
                    kept.verdict = Some(Reason::Limit);
                }
                serial
            }
            SdpMessage::Reclaim(serial) => {
                self.sdp.kept.get_mut(&serial)?.is_loan_due = true;
                serial
            }
            SdpMessage::Awaits(serial) => {
                match self.sdp.kept.get_mut(&serial) {
                    Some(kept) => kept.awaited_by.push(id),
                    None => _ = process.ledger.closing.fetch_sub(1, Relaxed),
                }
                serial
            }
        };
        self.tend(serial);
        Some(())
    }

    fn keep(&mut self, id: u64, serial: u64, socket: SdpSocket, files: Vec<OwnedFd>) -> Option<()> {
        let (sdp, mut files) = (&mut self.sdp, files.into_iter());
        let (page, process) = (files.next()?, sdp.processes.get_mut(&id)?);
        let known = sdp.pages.entry(rustix::fs::fstat(&page).ok()?.st_ino).or_default();
        let page = known.upgrade().or_else(|| Sealed::<EndPage>::map(page).ok().map(Rc::new))?;
        *known = Rc::downgrade(&page);
        let end =
            page.ends.get(socket.index as usize).filter(|_| !sdp.kept.contains_key(&serial))?;
        let Some((memory, file)) =
            files.next().and_then(|file| Some((Sealed::map(&file).ok()?, file)))
        else {
            if end.serial.load(Relaxed) == serial {
                end.keeper.store(0, Relaxed);
                end.ask_to_leave(Reason::Limit);
                end.stir(&process.knocker);
            }
            return None;
        };
        let mut kept = Kept::new(serial, socket, (page, memory), (id, process));
        kept.file = socket.is_shared.then_some(file);
        process.links.insert(serial);
        sdp.kept_files += usize::from(socket.is_shared);
        sdp.board.memory_in_use.fetch_add(kept.charge, Relaxed);
        sdp.kept.insert(serial, kept);
        sdp.publish_limits();
        if socket.bridge.is_some() {
            self.find_bridge(serial);
            self.tend(serial);
        }
        Some(())
    }

    fn remove_process(&mut self, id: u64) {
        let Some(process) = self.sdp.processes.remove(&id) else { return };
        let sdp = &mut self.sdp;
        // A link may keep the waker, and the process a copy of either.
        for socket in [&process.channel, &*process.knocker.0] {
            let _ = epoll::delete(&sdp.epoll, socket);
        }
        sdp.ended.include_process(&process.ledger);
        sdp.old_events.extend(process.ledger.trace.events());
        sdp.old_events.drain(..sdp.old_events.len().saturating_sub(KEPT_EVENTS));
        sdp.publish_limits();
        self.runs.entry(process.details.run).and_modify(|total| total.add(process.tally()));
        for serial in process.links {
            self.sdp.kept.entry(serial).and_modify(|kept| kept.lose_holder(id));
            self.tend(serial);
        }
    }

    pub fn sdp_traffic_of(&self, run: u64) -> impl Iterator<Item = Tally> {
        self.sdp
            .processes
            .values()
            .filter(move |process| process.details.run == run)
            .map(Process::tally)
    }
}
