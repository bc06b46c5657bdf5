//! Shows a tree to a program that only looks at `/sys` or `/dev`.

use softib_adapter::control::{Failure, Seat};

use crate::registry::Registry;

impl Registry {
    /// Gives the tree's directory in the fabric's home.
    pub fn show_view(
        &mut self,
        seat: &Seat,
        devices: &[String],
        with_counters: bool,
    ) -> Result<String, Failure> {
        let devices = self.subnet.devices_of(&seat.node, devices)?;
        self.take_seat(seat, false)?;
        let adapters: Vec<_> =
            devices.iter().map(|name| self.adapter(&seat.node, name)).collect::<Result<_, _>>()?;
        if with_counters {
            self.write_counters_of(&adapters)?;
        }
        self.subnet.sysfs_tree(&self.home, &adapters)
    }
}
