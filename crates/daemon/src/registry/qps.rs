//! Takes a QP through its states, with all that has to happen in the other parts on the way.

use softib_adapter::fabric::{MemberId, Xrc, index_of};
use softib_control::{Failure, QpRequest, Reply};
use softib_transport::{AttributeMask, Modification, QpAttributes, QpState};
use softib_wire::Gid;

use super::Registry;
use crate::handles::OpeningId;
use crate::objects::{QpView, Qps, for_half};
use crate::ports::PortChange;
use crate::revocation::Revocation;
use crate::timers::Timer;

impl Registry {
    pub fn publish_qp(&self, qpn: u32) {
        self.qps.publish(&self.xrc, qpn);
    }

    /// Lends the QPs what they depend on.
    fn with_qps<T>(&mut self, act: impl FnOnce(&mut Qps, &mut QpView) -> T) -> T {
        let mut view = QpView {
            subnet: &self.subnet,
            members: &mut self.members,
            store: &mut self.store,
            devices: &mut self.devices,
            cqs: &mut self.cqs,
            srqs: &mut self.srqs,
            xrc: &mut self.xrc,
        };
        act(&mut self.qps, &mut view)
    }

    pub fn create_qp(&mut self, member: MemberId, request: QpRequest) -> Result<u32, Failure> {
        let qpn = self.with_qps(|qps, view| qps.create(view, member, request))?;
        self.meters.open(qpn, self.qps[qpn].adapter());
        Ok(qpn)
    }

    /// The owner holds its posting lock during this call, so none of its threads has the lease.
    pub fn modify_qp(
        &mut self,
        member: MemberId,
        qpn: u32,
        change: &Modification,
    ) -> Result<(), Failure> {
        // What was queued behind a failure is flushed, however many turns that takes.
        let mut left = u32::MAX;
        while let qp = self.qps.owned(member, qpn)?
            && qp.config.qp.state() == QpState::Sqe
            && let queued = qp.queued(self.fabric.qp(qpn))
            && std::mem::replace(&mut left, queued) > queued
        {
            self.visit(qpn);
        }
        let config = self.qps[qpn].config;
        let change = &for_half(config.xrc, config.qp.state(), change);
        let mut attributes = config.qp.modified(change)?;
        if change.mask.contains(AttributeMask::AV) {
            attributes.address = self.subnet.route_from(&config.qp.port, &attributes.address)?;
        }
        if attributes.state != config.qp.state() {
            let change = || {
                (
                    format!("{} to {}", config.qp.state(), attributes.state),
                    match attributes.state {
                        QpState::Rtr if config.qp.qp_type.is_connected() => {
                            format!("peer QP {:#x}", attributes.dest_qpn)
                        }
                        _ => String::new(),
                    },
                )
            };
            self.recorder.note("adapter", (Some(member), Some(qpn)), change);
        }
        match attributes.state {
            QpState::Reset => self.reset_qp(qpn),
            QpState::Err => self.enter_error(qpn),
            state => {
                self.qps.set_attributes(&mut self.store, qpn, change, attributes)?;
                if change.mask.contains(AttributeMask::DEST_QPN) {
                    self.qps[qpn].peer_name = self.name_of(attributes.dest_qpn);
                }
                if config.xrc.is_none()
                    && matches!(
                        (config.qp.state(), state),
                        (QpState::Init, QpState::Rtr) | (QpState::Rtr, QpState::Rts)
                    )
                {
                    self.check_connection(qpn);
                }
                self.choose_link(qpn, change.mask.contains(AttributeMask::SQ_PSN));
                self.publish_qp(qpn);
                if !attributes.access.contains(config.qp.attributes.access) {
                    self.revoked.append(self.revoke_copies_to(qpn));
                }
                self.visit(qpn);
            }
        }
        Ok(())
    }

    /// Discards all requests without completions, and starts the QP's next incarnation.
    fn reset_qp(&mut self, qpn: u32) {
        self.report_stalls(qpn);
        self.meters.account(index_of(qpn), &self.qps, &mut self.subnet);
        if let Some(peer) = self.partner(qpn) {
            self.qps[peer].history.peer_has_left = true;
        }
        self.qps[qpn].history.peer_has_left = false;
        self.stop_sending_packets(qpn);
        let qp = &mut self.qps[qpn];
        qp.packets = None;
        qp.config.by_packets = false;
        let could_receive = qp.config.qp.state().receives();
        qp.config.qp.attributes = QpAttributes::default();
        qp.config.awaits_first_packet = false;
        self.publish_qp(qpn);
        if could_receive {
            self.qps[qpn].receives.ring.interrupt();
            self.revoked.append(self.revoke_copies_to(qpn));
            self.disown_taken_receives(qpn);
        }
        self.abandon_sends(qpn);
        self.timers.cancel(Timer::Sends(qpn));
        // What was acknowledged must be in its buffer, though nobody will poll for it.
        self.stages().settle(self.qps[qpn].receive_cq());
        self.qps.reincarnate(&mut self.store, qpn);
        self.publish_qp(qpn);
    }

    pub(super) fn query_qp(&self, member: MemberId, qpn: u32) -> Result<Reply, Failure> {
        let draining = self.qps.owned(member, qpn)?.drain.is_some();
        self.check_own_records(qpn);
        Ok(Reply::Attributes { attributes: self.qps.attributes(qpn), draining })
    }

    pub fn destroy_qp(&mut self, qpn: u32) {
        self.reset_qp(qpn);
        let Some(qp) = self.with_qps(|qps, view| qps.destroy(view, qpn)) else { return };
        if qp.users() > 0 {
            for gid in self.groups.forget(qpn) {
                self.link.close(gid.to_ip());
            }
        }
        self.count_for_runs(qp.owner.member, qpn);
        if !qp.config.has_srq {
            self.waiters.forget(qp.receive_queue());
        }
    }

    /// Lets go of an XRC target, which goes on in another opening or ends.
    pub(super) fn release_xrc_target(&mut self, opening: OpeningId, qpn: u32) {
        let Some(holders) = self.xrc.release(opening, qpn) else { return };
        match holders.first().copied() {
            Some(heir) => self.with_qps(|qps, view| qps.bequeath(view, qpn, heir)),
            None => self.destroy_qp(qpn),
        }
    }

    /// Revokes the copies that senders to a QP have under way.
    pub fn revoke_copies_to(&self, qpn: u32) -> Revocation {
        let mut revocation = Revocation::default();
        let qp = &self.qps[qpn];
        revocation.revoke_copies(self.fabric, &self.members, qp.owner.member);
        if let Some(Xrc::Target(domain)) = qp.config.xrc {
            for proxy in self.xrc.proxies(domain) {
                revocation.revoke_copies(self.fabric, &self.members, self.qps[proxy].owner.member);
            }
        }
        revocation
    }

    pub(super) fn attach_multicast(
        &mut self,
        member: MemberId,
        qpn: u32,
        gid: Gid,
        lid: u16,
    ) -> Result<(), Failure> {
        let listen = |adapter| {
            let port = self.subnet.port(adapter);
            match port.ip_gid.zip(self.subnet.interface_of(adapter)) {
                Some((own, interface)) if port.meets_hosts_in(gid) => {
                    self.link.join(gid.to_ip(), own.to_ip(), interface.index)
                }
                _ => Ok(()),
            }
        };
        self.groups.attach(&self.subnet, &mut self.qps, member, qpn, (gid, lid), listen)
    }

    pub(super) fn detach_multicast(
        &mut self,
        member: MemberId,
        qpn: u32,
        gid: Gid,
        lid: u16,
    ) -> Result<(), Failure> {
        if self.groups.detach(&self.subnet, &mut self.qps, member, qpn, (gid, lid))? {
            self.link.close(gid.to_ip());
        }
        Ok(())
    }

    /// Gives the QPs of a port what has changed there.
    pub fn follow_port(&mut self, change: &PortChange) {
        if let Some(port) = change.port {
            for qpn in self.qps.handles_where(|qp| qp.adapter() == change.adapter) {
                self.qps[qpn].config.qp.port = port;
                self.publish_qp(qpn);
            }
        }
        if change.is_readdressed {
            self.renew_routes();
        }
    }

    /// Publishes the route between two QPs again. Garbage must not cut their adapters off for good.
    pub fn recheck_route(&self, qpn: u32, peer: u32) {
        let adapter = |qpn| self.qps.get(qpn).map(|qp| qp.adapter());
        if let Some((own, far)) = adapter(qpn).zip(adapter(peer))
            && self.subnet.publish_routes(self.fabric, [(own, far), (far, own)])
        {
            self.renew_routes();
        }
    }

    /// Has every requester look for its responder again.
    pub fn renew_routes(&self) {
        for qp in self.qps.values() {
            self.publish_qp(qp.config.qp.number);
        }
    }
}
