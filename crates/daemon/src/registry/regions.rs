//! Memory regions.

use std::time::Duration;

use softib_adapter::fabric::{DISPLACED, KeyEntry, MOVES_AT_ONCE, MemberId};
use softib_checker::Site;
use softib_control::{Failure, Move, Registration};
use softib_transport::{Access, Region, RegionKind, limits};

use super::Registry;
use crate::displaced::Frozen;
use crate::members::Member;

/// The most ranges that an answer carries.
const RANGES: usize = 1024;

pub struct MemoryRegion {
    pub(super) region: Region,
    /// The address that it was registered at, whatever has become of those pages.
    origin: u64,
    /// Names the record with its list of CQs: its own, unless it overlaps another region.
    pub(super) list: u32,
    /// Some of its pages lack rights that it needs.
    is_guarded: bool,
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
            MemoryRegion {
                region,
                origin: region.address,
                list,
                is_guarded: false,
                site: self.call_site(member),
            },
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
            self.regions[index].is_guarded = false;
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

    /// Makes every copy of a region the daemon's. False if it has no addresses left for that.
    fn displace(&mut self, index: u32) -> bool {
        let (member, old) = (self.regions[index].owner.member, self.regions[index].region);
        if old.address & DISPLACED != 0 {
            return true;
        }
        let member = self.members.get_mut(&member);
        let new = member.and_then(|member| member.displaced.add((old.address, old.length)));
        let Some(new) = new else { return false };
        self.change_region(index, |_, known| known.region.address = new);
        true
    }

    /// Undoes that, unless there is still a reason for it.
    fn restore(&mut self, index: u32) {
        let known = &self.regions[index];
        let Region { key, address, length, .. } = known.region;
        let Some(Member { displaced, .. }) = self.members.get_mut(&known.owner.member) else {
            return;
        };
        let is_frozen = displaced.frozen.as_ref().is_some_and(|frozen| frozen.keys.contains(&key));
        if !known.is_guarded
            && !is_frozen
            && let Some(real) = displaced.unmoved((address, length))
        {
            self.change_region(index, |member, known| {
                member.displaced.remove((address, length));
                known.region.address = real;
            });
        }
    }

    /// The index of a member's region, unless another thread has deregistered it.
    fn index_of_region(&self, member: MemberId, key: u32) -> Option<u32> {
        let known = self.regions.owned(member, key >> 8).ok()?;
        (known.region.key == key).then_some(key >> 8)
    }

    pub(super) fn guard(&mut self, member: MemberId, key: u32, mut views: Vec<Move>) {
        let Some(index) = self.index_of_region(member, key) else { return };
        if self.displace(index)
            && let Some(Member { displaced, .. }) = self.members.get_mut(&member)
        {
            let known = &mut self.regions[index];
            known.is_guarded = true;
            views.retain(|view| can_be_mapped((view.to, view.length)));
            displaced.set_views((known.region.address, known.region.length), known.origin, &views);
        }
    }

    pub(super) fn unguard(&mut self, member: MemberId, key: u32) {
        let Some(index) = self.index_of_region(member, key) else { return };
        let Region { address, length, .. } = self.regions[index].region;
        if let Some(member) = self.members.get_mut(&member) {
            member.displaced.set_views((address, length), 0, &[]);
        }
        self.regions[index].is_guarded = false;
        self.restore(index);
    }

    /// Gives the registered pages within `range`, whose regions are the daemon's business now.
    /// The range joins any that have been frozen since the last thaw.
    pub(super) fn freeze(&mut self, member: MemberId, range: (u64, u64)) -> Vec<(u64, u64)> {
        let page = rustix::param::page_size() as u64;
        let (mut pages, mut keys) = (Vec::new(), Vec::new());
        for index in self.regions.handles_where(|known| {
            known.owner.member == member && !known.region.access.contains(Access::ON_DEMAND)
        }) {
            let Region { key, address, length, .. } = self.regions[index].region;
            let used = self.members[&member].displaced.used_within((address, length), range);
            if used.is_empty() || !self.displace(index) {
                continue;
            }
            keys.push(key);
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
        if let Some(member) = self.members.get_mut(&member).filter(|_| !keys.is_empty()) {
            let frozen = member.displaced.frozen.get_or_insert_default();
            frozen.ranges.push(range);
            frozen.keys.extend(keys);
        }
        pages.into_iter().map(|(start, end)| (start, end - start)).collect()
    }

    pub(super) fn thaw(&mut self, id: MemberId, moves: Vec<Move>) {
        let site = self.call_site(id);
        let Some(Member { displaced, .. }) = self.members.get_mut(&id) else { return };
        displaced.frozen.iter_mut().for_each(|frozen| frozen.moves.extend(&moves));
        let last = displaced.frozen.take_if(|_| moves.len() < MOVES_AT_ONCE);
        let Some(Frozen { mut keys, mut moves, .. }) = last else { return };
        keys.sort_unstable();
        keys.dedup();
        moves.retain(|moved| can_be_mapped((moved.to, moved.length)));
        moves.sort_by_key(|moved| moved.from);
        for key in keys {
            let Some(index) = self.index_of_region(id, key) else { continue };
            let Region { address, length, .. } = self.regions[index].region;
            if let Some(member) = self.members.get_mut(&id) {
                member.displaced.apply((address, length), &moves, site);
            }
            self.restore(index);
        }
        self.deliver_waiting(id);
    }
}
