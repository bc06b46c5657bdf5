//! Memory is given back after a burst of objects.

use std::time::Duration;

use super::Registry;
use crate::timers::Timer;

/// Fewer objects are not worth it.
const BURST: usize = 256;
/// Longer than a timewait, so that one trim covers a whole teardown.
const DELAY: Duration = Duration::from_secs(1);

impl Registry {
    fn count_objects(&self) -> usize {
        let verbs = [
            self.objects.qps.count(),
            self.objects.cqs.count(),
            self.objects.keys.regions.count(),
            self.objects.devices.pds.count(),
        ];
        verbs.iter().sum::<usize>() + self.cm.count() + self.managers.ids()
    }

    pub(super) fn plan_trim(&mut self) {
        let objects = self.count_objects();
        self.most_objects = self.most_objects.max(objects);
        if self.most_objects > BURST + 4 * objects {
            self.timers.set(Timer::Trim, DELAY);
        }
    }

    pub(super) fn trim(&mut self) {
        self.most_objects = self.count_objects();
        self.objects.trim();
        self.timers.shrink();
        #[cfg(target_env = "gnu")]
        // SAFETY: it only releases free memory.
        unsafe {
            libc::malloc_trim(0)
        };
    }
}
