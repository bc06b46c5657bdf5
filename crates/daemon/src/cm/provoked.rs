//! Faults on demand that befall connections.

use std::collections::BTreeSet;
use std::time::Duration;

use softib_adapter::control::{Detail, Harm, IdHandle, Notice, NoticeKind, Occasion, Offer};
use softib_transport::QpType;
use softib_wire::cm::{Rej, reason};

use crate::registry::Registry;
use crate::timers::Timer;

impl Registry {
    /// For an id whose REQ or REP has yet to leave. A fault takes that back, and plans the event.
    pub(super) fn provoke_connection(&mut self, handle: IdHandle) {
        let id = &self.cm.ids[&handle];
        let Some(fault) = (id.qp_type != QpType::Ud)
            .then_some(id.member)
            .and_then(|member| self.faults_at(member, Occasion::Connection).pop())
        else {
            return;
        };
        let why = format!("the fault {fault} has fired");
        let (notice, delay) = match fault.harm {
            Harm::CmReject(code) => {
                let offer = Offer {
                    private_data: Rej::default().private_data.0.to_vec(),
                    ..Offer::default()
                };
                let notice = self.failure(handle, NoticeKind::Rejected, code.into(), &why);
                (Notice { detail: Detail::Offer(offer), ..notice }, Duration::ZERO)
            }
            Harm::CmTimeout(delay) => {
                (self.failure(handle, NoticeKind::Unreachable, -libc::ETIMEDOUT, &why), delay)
            }
            _ => return,
        };
        let _ = self.reject(handle, reason::TIMEOUT, &[]);
        self.cm.id(handle).doom = Some(Box::new(notice));
        self.timers.set(Timer::Doom(handle), delay);
    }

    pub fn announce_doom(&mut self, handle: IdHandle) {
        if let Some(notice) = self.cm.ids.get_mut(&handle).and_then(|id| id.doom.take()) {
            self.cm.notify(*notice);
        }
    }

    /// A listener on the wildcard address has no device, and so no event.
    pub fn announce_removal(&mut self, adapters: &BTreeSet<usize>, cause: &str) {
        let bound = self
            .cm
            .ids
            .iter()
            .filter(|(_, id)| id.adapter.is_some_and(|own| adapters.contains(&own)));
        for handle in bound.map(|(handle, _)| *handle).collect::<Vec<_>>() {
            let cause = format!("the device was removed: {cause}");
            self.cm.notify(Notice { cause, ..Notice::new(handle, NoticeKind::DeviceRemoval) });
        }
    }
}
