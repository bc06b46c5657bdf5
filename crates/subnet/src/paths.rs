//! The administrator's path records.

use softib_wire::sa::{EXACTLY, PathRecord, status};
use softib_wire::{Gid, Mtu};

use crate::manager::Manager;
use crate::{End, Lane, Network, Rate};

/// About a second, as OpenSM gives.
pub(crate) const LIFETIME: u8 = 18;
/// Every path between 1,000 ports.
const MOST_PATHS: usize = 1_000_000;
const FULL_MEMBER: u16 = 0x8000;

mod component {
    pub const SERVICE_ID: u32 = 0;
    pub const DESTINATION_GID: u32 = 2;
    pub const SOURCE_GID: u32 = 3;
    pub const DESTINATION_LID: u32 = 4;
    pub const SOURCE_LID: u32 = 5;
    pub const FLOW_LABEL: u32 = 8;
    pub const TRAFFIC_CLASS: u32 = 10;
    pub const PKEY: u32 = 13;
    pub const SL: u32 = 15;
    /// Each selector's value is the next component.
    pub const MTU_SELECTOR: u32 = 16;
    pub const RATE_SELECTOR: u32 = 18;
}

/// The best of `offered`, which is in falling order, that a query's selector and value allow.
fn select<T: Ord + Copy>(
    mut offered: impl Iterator<Item = T>,
    demand: Option<(u8, T)>,
) -> Option<T> {
    offered.find(|value| match demand {
        Some((0, bound)) => *value > bound,
        Some((1, bound)) => *value < bound,
        Some((EXACTLY, bound)) => *value == bound,
        _ => true,
    })
}

impl Network {
    pub(crate) fn paths(
        &self,
        manager: &Manager,
        query: PathRecord,
        components: u64,
    ) -> Result<Vec<PathRecord>, u16> {
        let has = |component: u32| components >> component & 1 != 0;
        let ends = |gid: Option<Gid>, lid: Option<u16>| -> Vec<(End, u16)> {
            let all = manager.owners.iter().map(|(own, end)| (*end, lid.unwrap_or(*own)));
            all.filter(|(end, lid)| {
                self[*end].has_lid(*lid)
                    && gid.is_none_or(|gid| gid.0[8..] == self[*end].guid.to_be_bytes())
            })
            .collect()
        };
        let sources = ends(
            has(component::SOURCE_GID).then_some(query.source_gid),
            has(component::SOURCE_LID).then_some(query.source_lid),
        );
        let destinations = ends(
            has(component::DESTINATION_GID).then_some(query.destination_gid),
            has(component::DESTINATION_LID).then_some(query.destination_lid),
        );
        if sources.len() * destinations.len() > MOST_PATHS {
            return Err(status::NO_RESOURCES);
        }
        let pairs = sources
            .iter()
            .flat_map(|source| destinations.iter().map(move |destination| (*source, *destination)));
        Ok(pairs
            .filter_map(|(source, destination)| self.path(source, destination, &query, has))
            .collect())
    }

    fn path(
        &self,
        (from, source_lid): (End, u16),
        (to, destination_lid): (End, u16),
        query: &PathRecord,
        has: impl Fn(u32) -> bool,
    ) -> Option<PathRecord> {
        let mut slowest = self[from].rate;
        let mut links = 0;
        let each = |out: End| {
            links += 1;
            if links == 1 || self[out].rate.tenths_of_gbits() < slowest.tenths_of_gbits() {
                slowest = self[out].rate;
            }
        };
        self.walk(from, destination_lid, Lane::Data, each).ok()?;
        let is_shared = |own: &u16| {
            let admits =
                |other: &u16| (own ^ other) & !FULL_MEMBER == 0 && (own | other) & FULL_MEMBER != 0;
            own & !FULL_MEMBER != 0
                && self[to].pkeys.iter().any(admits)
                && (!has(component::PKEY) || (own ^ query.pkey) & !FULL_MEMBER == 0)
        };
        let demand = |selector, given: u8, value| {
            (has(selector) && has(selector + 1)).then_some((given, value))
        };
        let mtus = (1..=Mtu::Bytes4096 as u32).rev();
        let mut rates: Vec<_> = (2..=24)
            .map(Rate::tenths_of_code)
            .filter(|rate| *rate <= Rate::tenths_of_code(slowest.path_code()))
            .collect();
        rates.sort_unstable_by(|one, other| other.cmp(one));
        let rate = select(
            rates.into_iter(),
            demand(component::RATE_SELECTOR, query.rate_selector, Rate::tenths_of_code(query.rate)),
        )?;
        Some(PathRecord {
            service_id: if has(component::SERVICE_ID) { query.service_id } else { 0 },
            destination_gid: self[to].gid(),
            source_gid: self[from].gid(),
            destination_lid,
            source_lid,
            flow_label: if has(component::FLOW_LABEL) { query.flow_label } else { 0 },
            traffic_class: if has(component::TRAFFIC_CLASS) { query.traffic_class } else { 0 },
            reversible: true,
            pkey: self[from].pkeys.into_iter().find(is_shared)?,
            sl: if has(component::SL) { query.sl } else { 0 },
            mtu_selector: EXACTLY,
            mtu: select(
                mtus,
                demand(component::MTU_SELECTOR, query.mtu_selector, query.mtu.into()),
            )? as u8,
            rate_selector: EXACTLY,
            rate: (2..=24).find(|code| Rate::tenths_of_code(*code) == rate)?,
            lifetime_selector: EXACTLY,
            lifetime: if from == to { 0 } else { LIFETIME },
        })
    }
}
