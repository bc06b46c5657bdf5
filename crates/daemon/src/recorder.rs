//! What has happened: the trace, and the latest errors.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};
use softib_adapter::fabric::{MemberId, Step, TraceRing, Traced, timestamp};
use softib_control::{ErrorStatus, TraceEvent, TraceLog, errno_name};
use softib_transport::Opcode;

use crate::clock::Clock;
use crate::handles::Qpn;

const MOST_ERRORS: usize = 64;
const MOST_OWN_EVENTS: usize = 1 << 16;

/// A handle on the records, which all parts add to. It dates what they note.
#[derive(Clone, Default)]
pub struct Recorder(Rc<RefCell<Records>>);

#[derive(Default)]
struct Records {
    clock: Clock,
    is_tracing: bool,
    /// The members, and those that have left but may have events in the ring.
    names: FxHashMap<MemberId, (i32, String)>,
    /// The members that have been here only while the trace was off.
    untraced: FxHashSet<MemberId>,
    /// The daemon's own. Programs record theirs in the ring, from `ring_start` on.
    events: VecDeque<TraceEvent>,
    lost: u64,
    ring_start: u64,
    errors: VecDeque<(Instant, ErrorStatus)>,
}

fn program_of(pid: i32) -> String {
    let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    String::from_utf8_lossy(name.trim_ascii_end()).into_owned()
}

impl Records {
    fn name(&self, member: Option<MemberId>) -> (i32, String) {
        member.and_then(|member| self.names.get(&member).cloned()).unwrap_or_default()
    }

    /// A process that only uses SDP is no member, and has a name only while it lives.
    fn with_programs(&self, mut events: Vec<TraceEvent>) -> Vec<TraceEvent> {
        let mut programs: FxHashMap<i32, String> = self.names.values().cloned().collect();
        for event in &mut events {
            event
                .program
                .clone_from(programs.entry(event.pid).or_insert_with(|| program_of(event.pid)));
        }
        events
    }

    fn event_of(&self, Traced { time, member, thread, step }: Traced) -> TraceEvent {
        let (pid, program) = self.name(Some(member));
        let event = TraceEvent {
            time_ns: time,
            pid,
            tid: thread,
            program,
            category: "verbs".into(),
            ..TraceEvent::default()
        };
        let request = |name: &str, qpn, wr_id, bytes, detail| TraceEvent {
            name: name.into(),
            qpn,
            wr_id: Some(wr_id),
            bytes: Some(bytes),
            detail,
            ..event.clone()
        };
        let named = |opcode: u8| Opcode::from_code(opcode.into()).map_or("?", Opcode::name);
        match step {
            Step::Call { verb, nanoseconds, errno } => TraceEvent {
                name: verb.name().into(),
                duration_ns: Some(nanoseconds),
                detail: if errno == 0 { String::new() } else { errno_name(errno) },
                ..event
            },
            Step::Send { qpn, wr_id, opcode, bytes } => {
                request("ibv_post_send", Some(qpn), wr_id, bytes, named(opcode).into())
            }
            Step::Receive { queue, is_shared: false, wr_id, bytes } => {
                request("ibv_post_recv", Some(queue), wr_id, bytes, String::new())
            }
            Step::Receive { queue, wr_id, bytes, .. } => {
                request("ibv_post_srq_recv", None, wr_id, bytes, format!("SRQ {queue:#x}"))
            }
            Step::Completion { qpn, wr_id, opcode, bytes, status } => request(
                "completion",
                Some(qpn),
                wr_id,
                bytes,
                format!("{} {}", opcode.map_or("RECV", named), status.name()),
            ),
        }
    }
}

impl Recorder {
    pub fn new(clock: Clock) -> Self {
        Self(Rc::new(RefCell::new(Records { clock, ..Records::default() })))
    }

    pub fn is_tracing(&self) -> bool {
        self.0.borrow().is_tracing
    }

    pub fn welcome(&self, member: MemberId, pid: i32, program: &str) {
        let mut records = self.0.borrow_mut();
        records.names.insert(member, (pid, program.to_owned()));
        if !records.is_tracing {
            records.untraced.insert(member);
        }
    }

    pub fn take_leave(&self, member: MemberId, ring: TraceRing) {
        let mut records = self.0.borrow_mut();
        if records.untraced.remove(&member) || ring.end() == records.ring_start {
            records.names.remove(&member);
        }
    }

    /// `event` gives the name and the detail.
    pub fn note(
        &self,
        category: &str,
        (member, qpn): (Option<MemberId>, Option<Qpn>),
        event: impl FnOnce() -> (String, String),
    ) {
        if !self.is_tracing() {
            return;
        }
        let ((name, detail), mut records) = (event(), self.0.borrow_mut());
        let ((pid, program), category) = (records.name(member), category.into());
        if records.events.len() == MOST_OWN_EVENTS {
            records.events.pop_front();
            records.lost += 1;
        }
        records.events.push_back(TraceEvent {
            time_ns: timestamp(),
            pid,
            program,
            category,
            name,
            qpn: qpn.map(u32::from),
            detail,
            ..TraceEvent::default()
        });
    }

    pub fn note_error(&self, member: MemberId, qpn: Option<Qpn>, cause: &str) {
        self.note("adapter", (Some(member), qpn), || ("error".into(), cause.into()));
        let mut records = self.0.borrow_mut();
        let (pid, program) = records.name(Some(member));
        if records.errors.len() == MOST_ERRORS {
            records.errors.pop_front();
        }
        let now = records.clock.read();
        records.errors.push_back((
            now,
            ErrorStatus { age_ms: 0, pid, program, qpn: qpn.map(u32::from), cause: cause.into() },
        ));
    }

    pub fn errors(&self, now: Instant) -> Vec<ErrorStatus> {
        let aged = |(time, error): &(Instant, ErrorStatus)| ErrorStatus {
            age_ms: now.saturating_duration_since(*time).as_millis() as u64,
            ..error.clone()
        };
        self.0.borrow().errors.iter().map(aged).collect()
    }

    /// Gives the trace, with the events of programs in `ring` and SDP's, and switches or clears it.
    pub fn read_trace(
        &self,
        ring: TraceRing,
        of_sdp: Vec<TraceEvent>,
        switch: Option<bool>,
        clear: bool,
        is_member: impl Fn(MemberId) -> bool,
    ) -> TraceLog {
        let mut records = self.0.borrow_mut();
        let end = ring.end();
        let recorded = end.saturating_sub(records.ring_start);
        let kept = end - recorded.min(TraceRing::CAPACITY as u64)..end;
        let mut events: Vec<_> =
            kept.filter_map(|position| Some(records.event_of(ring.read(position)?))).collect();
        let lost = records.lost + (recorded - events.len() as u64);
        events.extend(records.events.iter().cloned());
        events.extend(records.with_programs(of_sdp));
        events.sort_by_key(|event| event.time_ns);
        records.is_tracing = switch.unwrap_or(records.is_tracing);
        if records.is_tracing {
            records.untraced.clear();
        }
        if clear {
            records.events = VecDeque::new();
            records.lost = 0;
            records.ring_start = end;
            records.names.retain(|member, _| is_member(*member));
        }
        TraceLog { on: records.is_tracing, lost, events }
    }
}
