//! Memory regions and windows.

use std::time::Duration;

use softib_adapter::control::{Failure, Move, Registration};
use softib_adapter::fabric::{DISPLACED, KeyEntry, MemberId};
use softib_transport::{
    Binding, QueuePair, Region, RegionKind, Window, WindowFault, WindowType, limits,
};

use super::Registry;

/// The most ranges that an answer carries.
const RANGES: usize = 1024;

pub struct MemoryRegion {
    region: Region,
}

pub struct MemoryWindow {
    window: Window,
    /// The key of the region that it is bound to.
    parent: Option<u32>,
}

fn region_for(key: u32, registration: Registration) -> Result<Region, Failure> {
    let Registration { pd, address, length, iova, access } = registration;
    if address.checked_add(length).is_none_or(|end| end & DISPLACED != 0)
        || iova.checked_add(length).is_none()
    {
        return Err(Failure::invalid("the region wraps around the address space"));
    }
    Ok(Region { key, kind: RegionKind::Memory, pd, access, iova, length, address })
}

impl Registry {
    fn new_key(&mut self) -> Result<u32, Failure> {
        let (index, generation) =
            self.key_indices.take(self.regions.count() + self.windows.count(), limits::KEYS)?;
        // Scattered, so that a key which is off by one is no neighbour's.
        Ok(index << 8 | (generation + index * 37) & 0xff)
    }

    fn free_key(&mut self, key: u32) {
        let index = key >> 8;
        self.key_indices.give_back(index, key.wrapping_sub(index * 37) & 0xff);
    }

    fn publish_region(&self, region: Region, changing: bool) {
        self.fabric.key(region.key).publish(Some(KeyEntry {
            region,
            parent: region.key,
            changing,
        }));
    }

    pub(super) fn register(
        &mut self,
        member: MemberId,
        registration: Registration,
    ) -> Result<u32, Failure> {
        let owner = self.pds.owned(member, registration.pd)?.owner;
        let region = Region { key: self.new_key()?, ..region_for(0, registration)? };
        self.fabric.key(region.key).forget_staging_cqs();
        self.publish_region(region, false);
        self.pds[region.pd].users += 1;
        self.regions.insert(region.key >> 8, owner, MemoryRegion { region });
        Ok(region.key)
    }

    /// Afterwards no copy into the region is under way, none can start, and the payloads that it
    /// had accepted are in place. The caller publishes what becomes of it.
    fn quiesce(&mut self, index: u32) -> (MemberId, Region) {
        let (member, region) = (self.regions[index].owner.member, self.regions[index].region);
        self.publish_region(region, true);
        self.revoke_copies(member);
        let (listed, others) = self.fabric.key(region.key).staging_cqs();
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

    fn forget_pages(&mut self, member: MemberId, region: &Region) -> Vec<(u64, u64)> {
        self.pds[region.pd].users -= 1;
        let displaced = self.members.get_mut(&member).map(|member| &mut member.displaced);
        let mut unused = displaced
            .map(|displaced| displaced.remove(region.address, region.length))
            .unwrap_or_default();
        unused.truncate(RANGES);
        unused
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
        let (_, mut old) = self.quiesce(key >> 8);
        if same_pages {
            new.address = std::mem::take(&mut old.address);
        }
        self.publish_region(new, false);
        self.regions[key >> 8].region = new;
        self.pds[new.pd].users += 1;
        Ok(self.forget_pages(member, &old))
    }

    /// Gives the ranges that were set aside for this region alone.
    pub(super) fn deregister(&mut self, index: u32) -> Vec<(u64, u64)> {
        let (member, region) = self.quiesce(index);
        self.fabric.key(region.key).publish(None);
        self.regions.remove(index);
        self.free_key(region.key);
        self.forget_pages(member, &region)
    }

    /// Gives the registered pages within `range`, whose regions are the daemon's business now.
    pub(super) fn freeze(&mut self, member: MemberId, range: (u64, u64)) -> Vec<(u64, u64)> {
        let page = rustix::param::page_size() as u64;
        let mut pages: Vec<(u64, u64)> = Vec::new();
        for index in self.regions.handles_where(|region| region.owner.member == member) {
            let Region { address, length, .. } = self.regions[index].region;
            let used = self.members[&member].displaced.used_within(address, length, range);
            if !used.is_empty() && address & DISPLACED == 0 {
                self.displace(index);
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
        self.members.entry(member).and_modify(|member| member.displaced.frozen = true);
        pages.into_iter().map(|(start, end)| (start, end - start)).collect()
    }

    fn displace(&mut self, index: u32) {
        let windows =
            self.windows.handles_where(|window| window.parent.is_some_and(|key| key >> 8 == index));
        windows.iter().for_each(|window| self.publish_window(*window, true));
        let (member, old) = self.quiesce(index);
        let Some(member) = self.members.get_mut(&member) else { return };
        let new = Region { address: member.displaced.add(old.address, old.length), ..old };
        self.regions[index].region = new;
        self.publish_region(new, false);
        for window in windows {
            if let Some(bound) = &mut self.windows[window].window.bound {
                bound.address = new.address + (bound.address - old.address);
            }
            self.publish_window(window, false);
        }
    }

    pub(super) fn thaw(&mut self, member: MemberId, moves: Vec<Move>) {
        if let Some(member) = self.members.get_mut(&member) {
            moves.into_iter().for_each(|moved| member.displaced.apply(moved));
            member.displaced.frozen = false;
        }
    }

    pub(super) fn allocate_window(
        &mut self,
        member: MemberId,
        pd: u32,
        window_type: WindowType,
    ) -> Result<u32, Failure> {
        let owner = self.pds.owned(member, pd)?.owner;
        let key = self.new_key()?;
        self.pds[pd].users += 1;
        self.windows.insert(
            key >> 8,
            owner,
            MemoryWindow { window: Window { window_type, pd, key, bound: None }, parent: None },
        );
        Ok(key)
    }

    pub(super) fn deallocate_window(&mut self, index: u32) {
        let window = self.windows[index].window;
        self.set_window(Window { bound: None, ..window }, None);
        self.windows.remove(index);
        self.pds[window.pd].users -= 1;
        self.free_key(window.key);
    }

    fn publish_window(&self, index: u32, changing: bool) {
        let MemoryWindow { window, parent } = &*self.windows[index];
        let entry =
            window.bound.zip(*parent).map(|(region, parent)| KeyEntry { region, parent, changing });
        self.fabric.key(window.key).publish(entry);
    }

    fn set_window(&mut self, window: Window, parent: Option<u32>) {
        let (index, parent) = (window.key >> 8, window.bound.and(parent));
        let old = std::mem::replace(&mut *self.windows[index], MemoryWindow { window, parent });
        self.publish_window(index, false);
        if let Some(parent) = parent {
            self.regions[parent >> 8].users += 1;
        }
        if let Some(parent) = old.parent {
            self.regions[parent >> 8].users -= 1;
            self.revoke_copies(self.windows[index].owner.member);
        }
    }

    fn window(&self, key: u32) -> Result<Window, WindowFault> {
        self.windows.get(key >> 8).map(|known| known.window).ok_or(WindowFault::NotAWindow(key))
    }

    pub fn bind_window(
        &mut self,
        qp: &QueuePair,
        key: u32,
        binding: &Binding,
    ) -> Result<(), WindowFault> {
        let region = self.regions.get(binding.region_key >> 8).map(|known| known.region);
        let bound = self.window(key)?.bind(
            qp,
            binding,
            region.filter(|region| region.key == binding.region_key),
        )?;
        self.set_window(bound, Some(binding.region_key));
        Ok(())
    }

    pub fn invalidate_window(&mut self, qp: &QueuePair, key: u32) -> Result<(), WindowFault> {
        self.window(key)?.invalidate(qp, key).map(|window| self.set_window(window, None))
    }
}
