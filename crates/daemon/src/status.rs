//! What is on the fabric, for `softib status`.

use std::collections::BTreeMap;

use softib_adapter::fabric::{CqView, Side, Xrc};
use softib_control::{AdapterStatus, Condition, ProcessStatus, QpStatus};
use softib_transport::{Port, QpState};
use softib_wire::smp::port_state;

use crate::handles::CqId;
use crate::management::Managers;
use crate::objects::Inventory;

pub fn adapters(objects: &Inventory, managers: &Managers) -> Vec<AdapterStatus> {
    let counters = objects.meters.totals(objects.subnet);
    let adapters = objects.subnet.adapters.ids().map(|index| {
        let adapter = &objects.subnet.adapters[index];
        let port = adapter.info.port;
        AdapterStatus {
            node: adapter.node.clone(),
            device: adapter.info.name.clone(),
            guid: format!("{:#018x}", port.guid),
            lid: port.lid,
            gids: (0..Port::GID_TABLE_LENGTH)
                .filter_map(|index| Some(port.gid(index)?.to_string()))
                .collect(),
            addr: objects.subnet.address_of(&adapter.node).map(|address| address.to_string()),
            networked: port.is_networked,
            mtu: port.mtu.bytes(),
            mads: managers.counters(index),
            state: match adapter.info.condition {
                Condition::Removed => "removed".into(),
                _ => port_state::name(adapter.info.state.logical).to_lowercase(),
            },
            counters: counters[index],
        }
    });
    adapters.collect()
}

pub fn processes(objects: &Inventory) -> Vec<ProcessStatus> {
    let mut processes = BTreeMap::new();
    for (id, member) in objects.members {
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
        for owner in owners {
            if let Some(process) = processes.get_mut(&owner) {
                *field(process) += 1;
            }
        }
    };
    count(&mut objects.devices.pds.owners(), |process| &mut process.pds);
    count(&mut objects.keys.regions.owners(), |process| &mut process.mrs);
    count(&mut objects.cqs.owners(), |process| &mut process.cqs);
    count(&mut objects.srqs.owners(), |process| &mut process.srqs);
    let mut qps = objects.qps.values().filter(|qp| !qp.is_internal()).map(|qp| qp.owner.member);
    count(&mut qps, |process| &mut process.qps);
    processes.into_values().collect()
}

pub fn qps(objects: &Inventory) -> Vec<QpStatus> {
    let mut statuses: Vec<_> = objects
        .qps
        .values()
        .filter(|qp| !qp.is_internal())
        .map(|qp| {
            let (config, record) = (&qp.config.qp, objects.fabric.qp(qp.config.qp.number));
            let adapter = &objects.subnet.adapters[qp.adapter()];
            let connected = config.qp_type.is_connected()
                && !matches!(config.state(), QpState::Reset | QpState::Init);
            let cq = |handle| {
                let view = CqView::open(objects.fabric, handle);
                let entries = view.map_or(0, |cq| {
                    cq.occupied(Side::Send).saturating_add(cq.occupied(Side::Receive))
                });
                let depth = objects.cqs[CqId(handle)].config.depth;
                (entries.min(depth), depth)
            };
            let [(send_cq_entries, send_cq_depth), (receive_cq_entries, receive_cq_depth)] =
                [qp.config.send_cq, qp.config.receive_cq].map(cq);
            QpStatus {
                qpn: config.number,
                pid: objects.members[&qp.owner.member].pid(),
                node: adapter.node.clone(),
                device: adapter.info.name.clone(),
                qp_type: config.qp_type,
                xrc: qp
                    .config
                    .xrc
                    .map(|role| if role == Xrc::Initiator { "send" } else { "recv" }.into()),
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
