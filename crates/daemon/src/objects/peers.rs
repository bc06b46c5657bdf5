//! A QP's peer: which it is, and what explanations say of it.

use softib_transport::{Fault, QpType, Status};

use super::Objects;
use crate::handles::Qpn;
use crate::ports::Subnet;

/// A status in words, with which its explanation begins.
pub fn heading(status: Status) -> &'static str {
    match status {
        Status::LocalLength => "local length error",
        Status::LocalProtection => "local protection error",
        Status::LocalAccess => "local access error",
        Status::RemoteInvalidRequest => "invalid request",
        Status::RemoteAccess => "remote access error",
        Status::RemoteOperation => "remote operation error",
        Status::RetriesExhausted => "retries exhausted",
        Status::RnrRetriesExhausted => "RNR retries exhausted",
        _ => "error",
    }
}

impl Objects {
    /// The QP on this fabric that `qpn` is connected to, and that is connected back.
    pub fn partner(&self, qpn: Qpn) -> Option<Qpn> {
        let own = &self.qps[qpn].config.qp;
        let peer = self
            .qps
            .get(Qpn(own.attributes.dest_qpn))
            .filter(|peer| !peer.history.peer_has_left)?;
        let peer = &peer.config.qp;
        let is_mutual =
            peer.attributes.dest_qpn == qpn.0 && peer.port.answers_to(&own.attributes.address);
        (own.qp_type != QpType::Ud && is_mutual).then_some(Qpn(peer.number))
    }

    /// Whose QP this is, as in "pid 812, server".
    pub fn name_of(&self, qpn: Qpn) -> Option<String> {
        let member = &self.members[&self.qps.get(qpn)?.owner.member];
        Some(format!("pid {}, {}", member.pid(), member.program.escape_debug()))
    }

    /// Names a QP as a peer, with its owner: the `remembered` one, if it is gone.
    pub fn mention(&self, qpn: Qpn, remembered: Option<&String>) -> String {
        match self.name_of(qpn).as_ref().or(remembered) {
            Some(name) => format!("peer QP {qpn:#x} ({name})"),
            None => format!("peer QP {qpn:#x}"),
        }
    }

    /// QP `peer`, to which QP `qpn` sends.
    pub fn mention_peer(&self, qpn: Qpn, peer: Qpn) -> String {
        let qp = &self.qps[qpn];
        let is_remote = qp.packets.as_ref().is_some_and(|end| !end.connection.path.is_local);
        match qp.config.qp.attributes.address.global.filter(|_| is_remote) {
            Some(route) => format!("peer QP {peer:#x} on {}", route.dgid.to_ip()),
            None => self.mention(peer, qp.peer_name.as_ref()),
        }
    }

    /// A fault in words, as the requester sees it.
    pub fn describe(&self, subnet: &Subnet, qpn: Qpn, peer: Qpn, fault: Fault) -> String {
        let qp = &self.qps[qpn];
        let (heading, named) = (heading(fault.status(QpType::Rc)), self.mention_peer(qpn, peer));
        match fault {
            Fault::Local(fault) => fault.to_string(),
            Fault::Unanswered(softib_transport::DropCause::NoSuchQp) if qp.peer_name.is_some() => {
                format!("{heading}: {named} is gone: it was destroyed, or its process has ended")
            }
            Fault::Unanswered(drop_cause @ softib_transport::DropCause::Unreachable) => {
                let [own, far] =
                    [Some(qp), self.qps.get(peer)].map(|end| end.unwrap_or(qp).adapter());
                let why = subnet.blockage(own, far).or_else(|| subnet.blockage(far, own));
                format!(
                    "{heading}: {named} {drop_cause}: {}",
                    why.as_deref().unwrap_or("the way was broken for a time")
                )
            }
            Fault::Unanswered(drop_cause) => format!("{heading}: {named} {drop_cause}"),
            Fault::ReceiverNotReady(_) => {
                format!(
                    "{heading}: {named} had no receive posted, and rnr_retry is {}",
                    qp.config.qp.attributes.rnr_retry
                )
            }
            Fault::Nak(nak) => format!("{heading}: {named} refused: {nak}"),
        }
    }

    /// Publishes the route between two QPs again. Garbage must not cut their adapters off for good.
    pub fn recheck_route(&self, subnet: &Subnet, qpn: Qpn, peer: Qpn) {
        let adapter = |qpn| self.qps.get(qpn).map(|qp| qp.adapter());
        if let Some((own, far)) = adapter(qpn).zip(adapter(peer))
            && subnet.publish_routes(self.fabric, [(own, far), (far, own)])
        {
            self.renew_routes();
        }
    }
}
