//! Datagrams that a program's own QP sends to a port's QP1.

use softib_adapter::execute::{Agent, DeferredWork, Executor, MoveError};
use softib_adapter::fabric::{Keys, Wqe};
use softib_management::mad::Address;
use softib_transport::{Fault, LocalFault, Sge, Spans};
use softib_wire::mad::{GSI_QKEY, GSI_QPN};

use super::{Deferred, Next};
use crate::handles::{AdapterId, Qpn};
use crate::management::address_of;

impl Deferred<'_> {
    pub(super) fn send_mad(&mut self, executor: &Executor, wqe: &Wqe, list: &[Sge]) -> Next {
        let qp = executor.own().config.qp;
        let qpn = Qpn(qp.number);
        let mut spans = Spans::new();
        let mut keys = Keys::new(self.objects.fabric);
        if let Err(fault) = qp.check_buffers(wqe.opcode, wqe.flags, list, &mut keys, &mut spans) {
            return self.on_fault(executor, wqe, Fault::Local(fault));
        }
        if self.subnet.is_remote(&qp.port, &wqe.datagram_address()) {
            return self.on_deferred_work(executor, wqe, DeferredWork::Packets);
        }
        let mut mad = Vec::new();
        for span in &spans {
            let start = mad.len();
            mad.resize(start + span.length as usize, 0);
            let loaded = self.objects.agent(qpn).load(span.address, (&mut mad[start..]).into());
            match loaded {
                Ok(()) => {}
                Err(MoveError::OutOfReach) => return self.let_owner_try(qpn),
                Err(_) => {
                    return self.on_fault(executor, wqe, Fault::Local(LocalFault::Memory));
                }
            }
        }

        let source = self.objects.qps[qpn].adapter();
        let address = wqe.datagram_address();
        let own = qp.port.answers_to(&address).then_some(source);
        let target = own.or(self.subnet.find(|port| port.answers_to(&address)));
        let has_key = qp.outgoing_qkey(wqe.datagram_target().1) == GSI_QKEY;
        if let Some(target) = target.filter(|_| has_key) {
            self.deliver_mad((source, qpn), (target, GSI_QPN), &mad);
        }
        self.pass_over(qpn);
        Next::Continue
    }

    /// Hands a datagram from a program's QP to QP0 or QP1 of an adapter.
    fn deliver_mad(&mut self, (source, qpn): (AdapterId, Qpn), to: (AdapterId, u32), mad: &[u8]) {
        if !self.objects.fabric.is_cut(source.0, to.0.0) {
            let from = Address { port: address_of(&self.subnet.port(source)), qpn: qpn.0 };
            self.managers.handle_mad(self.timers.now(), self.subnet, from, to, mad);
        }
    }
}
