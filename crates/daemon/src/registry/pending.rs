//! Calls that take several turns of the event loop, so that no other program waits for them.

use std::time::Duration;

use softib_adapter::fabric::MemberId;
use softib_control::{Call, Failure, IdRequest};

use super::Registry;
use crate::answer::Answer;
use crate::handles::ContextId;
use crate::revocation::{PAUSE, Revocation};
use crate::timers::Timer;

/// The turns that a QP gets before its owner changes or ends it.
const LAST_TURNS: u32 = 250;

/// How far a member's call has got.
pub enum Progress {
    Answered(Result<Answer, Failure>),
    /// The event loop is to [`Registry::resume`] it in each turn. A timer sees to the next.
    Pending(Box<Pending>),
}

/// A call whose member is waiting.
pub enum Pending {
    /// What was posted before the call must meet its QPs as they were. The last goes first.
    CatchingUp { member: MemberId, call: Call, qps: Vec<u32>, turns: u32 },
    /// It is done, but copies that it has forbidden may still be running.
    Revoking(Revocation, Result<Answer, Failure>),
}

impl Registry {
    /// Takes a member's call.
    pub fn call(&mut self, member: MemberId, call: Call) -> Progress {
        let mut qps = match call {
            Call::ModifyQp { qpn, .. }
            | Call::DestroyQp { qpn }
            | Call::Id { request: IdRequest::Disconnect { qp: Some(qpn) }, .. } => vec![qpn],
            Call::CloseDevice { context } => self.objects.qps.handles_in(ContextId(context)),
            Call::Ping => Vec::new(),
            _ => return self.carry_out_call(member, call),
        };
        qps.reverse();
        self.answer_bells();
        self.resume(Pending::CatchingUp { member, call, qps, turns: 0 })
    }

    /// Gives a pending call its next turn.
    pub fn resume(&mut self, pending: Pending) -> Progress {
        match pending {
            Pending::CatchingUp { member, call, mut qps, mut turns } => {
                while let Some(qpn) = qps.last() {
                    turns += 1;
                    if !self.deferred().catch_up(*qpn) && turns < LAST_TURNS {
                        return self.put_off(
                            Pending::CatchingUp { member, call, qps, turns },
                            Duration::ZERO,
                        );
                    }
                    qps.pop();
                    turns = 0;
                }
                self.carry_packets();
                self.carry_out_call(member, call)
            }
            Pending::Revoking(mut revocation, answer) => {
                if revocation.is_over(self.objects.fabric, &self.objects.members, self.timers.now())
                {
                    return Progress::Answered(answer);
                }
                self.put_off(Pending::Revoking(revocation, answer), PAUSE)
            }
        }
    }

    fn carry_out_call(&mut self, member: MemberId, call: Call) -> Progress {
        let answer = self.answer(member, call);
        let revocation = std::mem::take(&mut self.objects.revoked);
        self.resume(Pending::Revoking(revocation, answer))
    }

    fn put_off(&mut self, pending: Pending, delay: Duration) -> Progress {
        self.timers.set(Timer::Calls, delay);
        Progress::Pending(Box::new(pending))
    }
}
