//! What processes under libsdp say on their channels.

use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustc_hash::FxHashSet;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use softib_control::{self as control, SdpMessage, SdpProcess};
use softib_sdp_link::{Reason, tcp, waker};
use softib_shm::Sealed;

use super::Sdp;
use super::process::{Knocker, Process, ProcessId};
use super::view::{Event, Family, View};
use crate::handles::LinkSerial;
use crate::timers::Timer;

/// From one process in one turn, so that the others get theirs.
const MESSAGES_PER_TURN: usize = 64;
/// Anybody can knock, so knocks are answered no more often than this.
const KNOCK_PERIOD: Duration = Duration::from_micros(200);

impl Sdp {
    /// Admits a process. `files` are its channel, its ledger and its waker. If this fails, it sees
    /// the first close.
    pub fn join(
        &mut self,
        family: &Family,
        details: SdpProcess,
        files: Vec<OwnedFd>,
    ) -> std::io::Result<()> {
        let [channel, ledger, knocked] = files.try_into().map_err(|_| Errno::MFILE)?;
        self.last_process += 1;
        let id = ProcessId(self.last_process);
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
        let data = |kind| epoll::EventData::new_u64(id.0 << 1 | kind);
        let once = epoll::EventFlags::IN | epoll::EventFlags::ONESHOT;
        epoll::add(&self.epoll, &*process.knocker.0, data(1), once)?;
        epoll::add(&self.epoll, &process.channel, data(0), epoll::EventFlags::IN)?;
        self.links.processes.insert(id, process);
        self.links.publish_limits();
        Ok(())
    }

    /// Takes what the processes have said.
    pub fn serve(&mut self, view: &mut View) {
        let mut events = Vec::with_capacity(64);
        let room = rustix::buffer::spare_capacity(&mut events);
        let _ = epoll::wait(&self.epoll, room, Some(&Timespec::default()));
        for token in events.iter().map(|event: &epoll::Event| event.data.u64()) {
            if token & 1 == 0 {
                self.read_channel(view, ProcessId(token >> 1));
            } else if let Some(process) = self.links.processes.get_mut(&ProcessId(token >> 1)) {
                process.is_knocked = true;
                view.timers.set(Timer::SdpKnocks, KNOCK_PERIOD);
            }
        }
    }

    /// Tends the links of the processes at which a peer has knocked, as it waits for a recall.
    pub fn answer_knocks(&mut self, view: &mut View) {
        let mut serials = Vec::new();
        for (id, process) in &mut self.links.processes {
            if std::mem::take(&mut process.is_knocked) {
                let waker = &*process.knocker.0;
                for _ in 0..MESSAGES_PER_TURN {
                    if waker::take_key(waker).is_none() {
                        break;
                    }
                }
                let once = epoll::EventFlags::IN | epoll::EventFlags::ONESHOT;
                let _ = epoll::modify(
                    &self.epoll,
                    waker,
                    epoll::EventData::new_u64(id.0 << 1 | 1),
                    once,
                );
                serials.extend(&process.links);
            }
        }
        for serial in serials {
            self.links.tend(view, serial);
        }
    }

    fn read_channel(&mut self, view: &mut View, id: ProcessId) {
        let mut count = 0;
        while count < MESSAGES_PER_TURN {
            let Some(process) = self.links.processes.get(&id) else { return };
            match control::receive_now(&process.channel, &mut self.scratch) {
                Ok(message) => _ = self.handle_message(view, id, message.body, message.descriptors),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => return self.remove_process(view, id),
            }
            count += 1;
        }
        if let Some(process) = self.links.processes.get(&id) {
            self.links.returns.acknowledge(id, process, count as u32);
        }
    }

    /// `None` if the message leads to nothing.
    fn handle_message(
        &mut self,
        view: &mut View,
        id: ProcessId,
        message: SdpMessage,
        mut files: Vec<OwnedFd>,
    ) -> Option<()> {
        let links = &mut self.links;
        let process = links.processes.get_mut(&id)?;
        let serial = match message {
            SdpMessage::Route(peer) => {
                let source = self.bridges.source_towards(view, &process.family, peer);
                return control::send_now(files.pop()?, &source, &[]).ok();
            }
            SdpMessage::Linked(serial, socket) => {
                links.keep(view.now(), id, LinkSerial(serial), socket, files)?;
                socket.bridge?;
                self.bridges.find(links, view, LinkSerial(serial));
                serial
            }
            SdpMessage::Ring(serial) => {
                if let Some(qpn) = links.kept.get(&LinkSerial(serial))?.bridge {
                    view.link.touch(qpn);
                    return Some(());
                }
                serial
            }
            SdpMessage::Fetch(serial) => {
                let [answers, proof] = <[_; 2]>::try_from(files).ok()?;
                let kept = links.kept.get(&LinkSerial(serial))?;
                if tcp::cookie(proof.as_raw_fd()) != Some(kept.socket.cookie) {
                    return None;
                }
                return control::send_now(answers, &None::<()>, &[kept.file.as_ref()?.as_fd()])
                    .ok();
            }
            SdpMessage::Holds(serial) => {
                let kept = links.kept.get_mut(&LinkSerial(serial))?;
                if process.links.insert(LinkSerial(serial)) {
                    kept.holders.push(id);
                }
                serial
            }
            SdpMessage::Released(serial) => {
                process.links.remove(&LinkSerial(serial));
                links.kept.get_mut(&LinkSerial(serial))?.lose_holder(id, view.now());
                serial
            }
            SdpMessage::Lend(serial) => {
                links.publish_limits();
                let kept = links.kept.get_mut(&LinkSerial(serial))?;
                kept.take_loan(files.pop(), view.now());
                // Loans that were under way would take the last descriptors, and the next be lost.
                if links.board.lacks_descriptors.load(Relaxed) != 0 {
                    kept.verdict = Some(Reason::Limit);
                }
                serial
            }
            SdpMessage::Reclaim(serial) => {
                links.kept.get_mut(&LinkSerial(serial))?.is_loan_due = true;
                serial
            }
            SdpMessage::Awaits(serial) => {
                match links.kept.get_mut(&LinkSerial(serial)) {
                    Some(kept) => kept.awaited_by.push(id),
                    None => _ = process.ledger.closing.fetch_sub(1, Relaxed),
                }
                serial
            }
        };
        links.tend(view, LinkSerial(serial));
        Some(())
    }

    fn remove_process(&mut self, view: &mut View, id: ProcessId) {
        let Some(process) = self.links.processes.remove(&id) else { return };
        // A link may keep the waker, and the process a copy of either.
        for socket in [&process.channel, &*process.knocker.0] {
            let _ = epoll::delete(&self.epoll, socket);
        }
        self.history.include(&process.ledger);
        self.links.publish_limits();
        view.events.push(Event::Traffic(process.details.run, process.tally()));
        for serial in process.links {
            self.links.kept.entry(serial).and_modify(|kept| kept.lose_holder(id, view.now()));
            self.links.tend(view, serial);
        }
    }
}
