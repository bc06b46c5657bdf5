//! Memory windows.

use softib_adapter::fabric::{KeyEntry, MemberId};
use softib_control::Failure;
use softib_transport::{Binding, QueuePair, Window, WindowFault, WindowType};

use super::Registry;

pub struct MemoryWindow {
    pub(super) window: Window,
    /// The key of the region that it is bound to.
    pub(super) parent: Option<u32>,
}

impl Registry {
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

    pub(super) fn publish_window(&self, index: u32, changing: bool) {
        let MemoryWindow { window, parent } = &*self.windows[index];
        let list = parent.map(|key| self.regions[key >> 8].list);
        let entry =
            window.bound.zip(list).map(|(region, parent)| KeyEntry { region, parent, changing });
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
