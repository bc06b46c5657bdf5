//! Memory regions.

use std::time::Duration;

use softib_adapter::control::{Failure, Move, Registration};
use softib_adapter::fabric::{DISPLACED, KeyEntry, MOVES_AT_ONCE, MemberId};
use softib_checker::Site;
use softib_transport::{Access, Region, RegionKind, limits};

use super::Registry;
use crate::members::Member;

/// The most ranges that an answer carries.
const RANGES: usize = 1024;

pub struct MemoryRegion {
    pub(super) region: Region,
    /// The address that it was registered at, whatever has become of those pages.
    origin: u64,
    /// Names the record with its list of CQs: its own, unless it overlaps another region.
    pub(super) list: u32,
    pub site: Site,
}

impl MemoryRegion {
    /// Its key, if it has this address.
    pub fn key_for(&self, address: u64) -> Option<u32> {
        (address.wrapping_sub(self.region.address) < self.region.length).then_some(self.region.key)
    }
}

fn can_be_mapped((address, length): (u64, u64)) -> bool {
    address.checked_add(length).is_some_and(|end| end & DISPLACED == 0)
}

fn region_for(key: u32, registration: Registration) -> Result<Region, Failure> {
    let Registration { pd, address, length, iova, access } = registration;
    if !can_be_mapped((address, length)) || iova.checked_add(length).is_none() {
        return Err(Failure::invalid("the region wraps around the address space"));
    }
    Ok(Region { key, kind: RegionKind::Memory, pd, access, iova, length, address })
}

/// Joins unused ranges that touch. Any that still don't fit stay mapped in their process.
pub(super) fn fit_for_answer(mut unused: Vec<(u64, u64)>) -> Vec<(u64, u64)> {
    unused.sort_unstable();
    unused.dedup_by(|next, kept| {
        let touches = kept.0.checked_add(kept.1) == Some(next.0);
        kept.1 = if touches { kept.1.saturating_add(next.1) } else { kept.1 };
        touches
    });
    unused.truncate(RANGES);
    unused
}

impl Registry {
    pub(super) fn new_key(&mut self) -> Result<u32, Failure> {
        let (index, generation) =
            self.key_indices.take(self.regions.count() + self.windows.count(), limits::KEYS)?;
        // Scattered, so that a key which is off by one is no neighbour's.
        Ok(index << 8 | (generation + index * 37) & 0xff)
    }

    pub(super) fn free_key(&mut self, key: u32) {
        let index = key >> 8;
        self.key_indices.give_back(index, key.wrapping_sub(index * 37) & 0xff);
    }

    fn publish_region(&self, index: u32, changing: bool) {
        let MemoryRegion { region, list, .. } = *self.regions[index];
        self.fabric.key(region.key).publish(Some(KeyEntry { region, parent: list, changing }));
    }

    /// Notes where a region is, and gives the key of the list of CQs that it is to use.
    fn find_aliases(&mut self, member: MemberId, region: &Region, origin: u64) -> u32 {
        let aliases = self.members.get_mut(&member).map(|member| &mut member.aliases);
        let Some(others) =
            aliases.and_then(|aliases| aliases.add(region.key >> 8, origin, region.length))
        else {
            self.fabric.key(region.key).forget_staging_cqs();
            return region.key;
        };
        for other in others {
            self.change_region(other, |_, known| known.list = member.alias_key());
        }
        member.alias_key()
    }

    /// Changes a region, and the windows that are bound to it, while nobody uses them.
    fn change_region(&mut self, index: u32, change: impl FnOnce(&mut Member, &mut MemoryRegion)) {
        let windows = match self.regions[index].users {
            0 => Vec::new(),
            _ => self
                .windows
                .handles_where(|window| window.parent.is_some_and(|key| key >> 8 == index)),
        };
        windows.iter().for_each(|window| self.publish_window(*window, true));
        let (member, old) = self.quiesce(index);
        if let Some(member) = self.members.get_mut(&member) {
            change(member, &mut self.regions[index]);
        }
        self.publish_region(index, false);
        for window in windows {
            if let Some(bound) = &mut self.windows[window].window.bound {
                bound.address = self.regions[index].region.address + (bound.address - old.address);
            }
            self.publish_window(window, false);
        }
    }

    pub(super) fn register(
        &mut self,
        member: MemberId,
        registration: Registration,
    ) -> Result<u32, Failure> {
        let owner = self.pds.owned(member, registration.pd)?.owner;
        let region = Region { key: self.new_key()?, ..region_for(0, registration)? };
        let list = self.find_aliases(member, &region, region.address);
        self.pds[region.pd].users += 1;
        self.regions.insert(
            region.key >> 8,
            owner,
            MemoryRegion { region, origin: region.address, list, site: self.call_site(member) },
        );
        self.publish_region(region.key >> 8, false);
        Ok(region.key)
    }

    /// Afterwards no copy into the region is under way, none can start, and the payloads that it
    /// had accepted are in place. The caller publishes what becomes of it.
    fn quiesce(&mut self, index: u32) -> (MemberId, Region) {
        let (member, region) = (self.regions[index].owner.member, self.regions[index].region);
        self.publish_region(index, true);
        self.revoke_copies(member);
        let (listed, others) = self.fabric.key(self.regions[index].list).staging_cqs();
        let cqs = if others {
            self.cqs.handles_where(|cq| cq.owner.member == member)
        } else {
            listed.to_vec()
        };
        for cq in cqs {
            // What is left is with another thread of the caller, which is placing it now.
            for _ in 0..1000 {
                if self.settle(cq) {
                    break;
                }
                std::thread::sleep(Duration::from_micros(50));
            }
        }
        (member, region)
    }

    /// Gives the ranges that were set aside for this region alone.
    fn forget_pages(&mut self, member: MemberId, index: u32) -> Vec<(u64, u64)> {
        let MemoryRegion { region, origin, .. } = *self.regions[index];
        let Some(member) = self.members.get_mut(&member) else { return Vec::new() };
        member.aliases.remove(origin);
        fit_for_answer(member.displaced.remove((region.address, region.length)))
    }

    pub(super) fn reregister(
        &mut self,
        member: MemberId,
        key: u32,
        registration: Registration,
        same_pages: bool,
    ) -> Result<Vec<(u64, u64)>, Failure> {
        self.regions.check_unused(member, key >> 8)?;
        self.pds.beside(self.regions[key >> 8].owner, registration.pd)?;
        let mut new = region_for(self.regions[key >> 8].region.key, registration)?;
        let (index, mut unused) = (key >> 8, Vec::new());
        let (_, old) = self.quiesce(index);
        if same_pages {
            (new.address, new.length) = (old.address, old.length);
        } else {
            unused = self.forget_pages(member, index);
            self.regions[index].list = self.find_aliases(member, &new, new.address);
            self.regions[index].origin = new.address;
        }
        self.regions[index].region = new;
        self.publish_region(index, false);
        self.pds[old.pd].users -= 1;
        self.pds[new.pd].users += 1;
        Ok(unused)
    }

    /// Gives the ranges that were set aside for this region alone.
    pub(super) fn deregister(&mut self, index: u32) -> Vec<(u64, u64)> {
        let (member, region) = self.quiesce(index);
        self.fabric.key(region.key).publish(None);
        let unused = self.forget_pages(member, index);
        self.regions.remove(index);
        self.pds[region.pd].users -= 1;
        self.free_key(region.key);
        unused
    }

    /// Gives the registered pages within `range`, whose regions are the daemon's business now.
    pub(super) fn freeze(&mut self, member: MemberId, range: (u64, u64)) -> Vec<(u64, u64)> {
        let page = rustix::param::page_size() as u64;
        let (mut pages, mut frozen) = (Vec::new(), Vec::new());
        for index in self.regions.handles_where(|known| {
            known.owner.member == member && !known.region.access.contains(Access::ON_DEMAND)
        }) {
            let Region { key, address, length, .. } = self.regions[index].region;
            let displaced = &self.members[&member].displaced;
            let used = displaced.used_within((address, length), range);
            if used.is_empty() || (address & DISPLACED == 0 && !displaced.has_room_for(length)) {
                continue;
            }
            frozen.push(key);
            if address & DISPLACED == 0 {
                self.change_region(index, |member, known| {
                    known.region.address = member.displaced.add((address, length))
                });
            }
            pages.extend(used.iter().map(|(start, length)| {
                (start - start % page, (start + length).next_multiple_of(page))
            }));
        }
        pages.sort_unstable();
        let join_all = pages.len() > RANGES;
        pages.dedup_by(|next, kept| {
            let joined = next.0 <= kept.1 || join_all;
            kept.1 = if joined { kept.1.max(next.1) } else { kept.1 };
            joined
        });
        self.members.entry(member).and_modify(|member| member.displaced.frozen = frozen);
        pages.into_iter().map(|(start, end)| (start, end - start)).collect()
    }

    pub(super) fn thaw(&mut self, id: MemberId, moves: Vec<Move>) {
        let site = self.call_site(id);
        let Some(Member { displaced, .. }) = self.members.get_mut(&id) else { return };
        displaced.reported.extend(&moves);
        if moves.len() == MOVES_AT_ONCE {
            return;
        }
        let mut moves = std::mem::take(&mut displaced.reported);
        moves.retain(|moved| can_be_mapped((moved.to, moved.length)));
        moves.sort_by_key(|moved| moved.from);
        for key in std::mem::take(&mut displaced.frozen) {
            let region = self
                .regions
                .get(key >> 8)
                .map(|known| known.region)
                .filter(|region| region.key == key);
            let Some((region, member)) = region.zip(self.members.get_mut(&id)) else { continue };
            let extent = (region.address, region.length);
            member.displaced.apply(extent, &moves, site);
            if let Some(real) = member.displaced.unmoved(extent) {
                member.displaced.remove(extent);
                self.change_region(key >> 8, |_, known| known.region.address = real);
            }
        }
    }
}
