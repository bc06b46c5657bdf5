//! What is on the fabric, for `softib status`.

use std::collections::BTreeMap;

use softib_adapter::fabric::{CqView, Side, Xrc};
use softib_control::{AdapterStatus, Condition, FabricStatus, Failure, ProcessStatus, QpStatus};
use softib_transport::{Link, Port, QpState};
use softib_wire::smp::port_state;

use crate::answer::in_file;
use crate::registry::{Answer, Registry};

impl Registry {
    pub fn write_status(&self) -> Result<Answer, Failure> {
        let status = FabricStatus {
            daemon_pid: std::process::id() as i32,
            link: self.subnet.link,
            kept_up: self.kept_up,
            subnet: (self.subnet.link != Link::Roce).then(|| self.subnet.topology.status()),
            capture: self.link.capture.as_ref().map(|capture| capture.path.display().to_string()),
            capture_error: self
                .link
                .capture
                .as_ref()
                .and_then(|capture| Some(capture.error.as_ref()?.to_string())),
            faults: self.link.faults().map(|faults| faults.to_string()),
            packets: self.link.counters,
            reserved_bytes: self.heap.reserved,
            adapters: self.adapter_statuses(),
            processes: self.process_statuses(),
            qps: self.qp_statuses(),
            sdp_sockets: self.sdp.statuses(),
            listeners: self.cm.listeners(&self.members),
            connections: self.cm.connections(&self.members, &self.managers),
            cm_ids: self.cm.count() as u64,
            communication_ids: self.managers.ids() as u64,
            injected: self.fault_statuses(),
            errors: self.recorder.errors(),
        };
        in_file(&postcard::to_allocvec(&status).map_err(std::io::Error::other)?)
    }

    pub fn draw(&self) -> Result<Answer, Failure> {
        match self.subnet.link {
            Link::Roce => Err(Failure::invalid("a RoCE fabric has no subnet to draw")),
            _ => in_file(self.subnet.topology.network.to_dot().as_bytes()),
        }
    }

    fn adapter_statuses(&self) -> Vec<AdapterStatus> {
        let counters = self.meters.totals(&self.subnet);
        let adapters = self.subnet.adapters.iter().enumerate().map(|(index, adapter)| {
            let port = adapter.info.port;
            AdapterStatus {
                node: adapter.node.clone(),
                device: adapter.info.name.clone(),
                guid: format!("{:#018x}", port.guid),
                lid: port.lid,
                gids: (0..Port::GID_TABLE_LENGTH)
                    .filter_map(|index| Some(port.gid(index)?.to_string()))
                    .collect(),
                addr: self.subnet.address_of(&adapter.node).map(|address| address.to_string()),
                networked: port.is_networked,
                mtu: port.mtu.bytes(),
                mads: self.managers.counters(index),
                state: match adapter.info.condition {
                    Condition::Removed => "removed".into(),
                    _ => port_state::name(adapter.info.state.logical).to_lowercase(),
                },
                counters: counters[index],
            }
        });
        adapters.collect()
    }

    fn process_statuses(&self) -> Vec<ProcessStatus> {
        let mut processes = BTreeMap::new();
        for (id, member) in &self.members {
            let status = ProcessStatus {
                pid: member.pid(),
                program: member.program.clone(),
                node: member.node.clone(),
                memory_access: if member.by_pid.is_some() { "process_vm" } else { "descriptor" }
                    .to_owned(),
                pds: 0,
                mrs: 0,
                cqs: 0,
                srqs: 0,
                qps: 0,
            };
            processes.insert(*id, status);
        }
        let mut count = |owners: &mut dyn Iterator<Item = _>,
                         field: fn(&mut ProcessStatus) -> &mut u32| {
            owners.for_each(|owner| {
                processes.get_mut(&owner).into_iter().for_each(|process| *field(process) += 1)
            });
        };
        count(&mut self.pds.owners(), |process| &mut process.pds);
        count(&mut self.regions.owners(), |process| &mut process.mrs);
        count(&mut self.cqs.owners(), |process| &mut process.cqs);
        count(&mut self.srqs.owners(), |process| &mut process.srqs);
        let mut qps = self.qps.values().filter(|qp| !qp.is_internal()).map(|qp| qp.owner.member);
        count(&mut qps, |process| &mut process.qps);
        processes.into_values().collect()
    }

    fn qp_statuses(&self) -> Vec<QpStatus> {
        let mut statuses: Vec<_> =
            self.qps
                .values()
                .filter(|qp| !qp.is_internal())
                .map(|qp| {
                    let (config, record) = (&qp.config.qp, self.fabric.qp(qp.config.qp.number));
                    let adapter = &self.subnet.adapters[self.contexts[qp.owner.context].adapter];
                    let connected = config.qp_type.is_connected()
                        && !matches!(config.state(), QpState::Reset | QpState::Init);
                    let cq = |handle| {
                        let view = CqView::open(self.fabric, handle);
                        let entries = view.map_or(0, |cq| {
                            cq.occupied(Side::Send).saturating_add(cq.occupied(Side::Receive))
                        });
                        let depth = self.cqs[handle].config.depth;
                        (entries.min(depth), depth)
                    };
                    let [(send_cq_entries, send_cq_depth), (receive_cq_entries, receive_cq_depth)] =
                        [qp.config.send_cq, qp.config.receive_cq].map(cq);
                    QpStatus {
                        qpn: config.number,
                        pid: self.members[&qp.owner.member].pid(),
                        node: adapter.node.clone(),
                        device: adapter.info.name.clone(),
                        qp_type: config.qp_type,
                        xrc: qp.config.xrc.map(|role| {
                            if role == Xrc::Initiator { "send" } else { "recv" }.into()
                        }),
                        state: config.state(),
                        peer_qpn: connected.then_some(config.attributes.dest_qpn),
                        queued_sends: qp.queued(record),
                        send_depth: qp.config.sends.depth,
                        posted_receives: qp.receives.on_offer(qp.config.receives.depth),
                        receive_depth: qp.config.receives.depth,
                        srq: qp.config.has_srq.then_some(qp.config.receives.id),
                        send_cq_entries,
                        send_cq_depth,
                        receive_cq_entries,
                        receive_cq_depth,
                        rnr_waits: record.requester.stalls.waits().0,
                        rnr_wait_ns: record.requester.stalls.time_lost().as_nanos() as u64,
                        requests_completed: record.requester.traffic.messages(),
                        request_bytes: record.requester.traffic.bytes(),
                        requests_served: record.served.messages(),
                        served_bytes: record.served.bytes(),
                        error: qp.explanation.as_ref().map(|(text, _)| text.clone()),
                    }
                })
                .collect();
        statuses.sort_by_key(|status| status.qpn);
        statuses
    }
}
