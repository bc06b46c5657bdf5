//! Faults on demand that befall connections.

use std::collections::BTreeSet;
use std::time::Duration;

use softib_control::{CmEvent, CmEventKind, ConnParam, Detail, FaultEffect, IdHandle, Occasion};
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
        let (cm_event, delay) = match fault.effect {
            FaultEffect::CmReject(code) => {
                let conn_param = ConnParam {
                    private_data: Rej::default().private_data.0.to_vec(),
                    ..ConnParam::default()
                };
                let cm_event = self.failure(handle, CmEventKind::Rejected, code.into(), &why);
                (CmEvent { detail: Detail::ConnParam(conn_param), ..cm_event }, Duration::ZERO)
            }
            FaultEffect::CmTimeout(delay) => {
                (self.failure(handle, CmEventKind::Unreachable, -libc::ETIMEDOUT, &why), delay)
            }
            _ => return,
        };
        let _ = self.reject(handle, reason::TIMEOUT, &[]);
        self.cm.id(handle).injected_event = Some(Box::new(cm_event));
        self.timers.set(Timer::InjectedCmEvent(handle), delay);
    }

    pub fn deliver_injected_event(&mut self, handle: IdHandle) {
        if let Some(cm_event) = self.cm.ids.get_mut(&handle).and_then(|id| id.injected_event.take())
        {
            self.cm.notify(*cm_event);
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
            self.cm.notify(CmEvent { cause, ..CmEvent::new(handle, CmEventKind::DeviceRemoval) });
        }
    }
}
