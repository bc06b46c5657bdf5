//! Shows a tree to a program that only looks at `/sys` or `/dev`.

use softib_control::{Failure, NodeSettings};

use crate::registry::Registry;

impl Registry {
    /// Gives the tree's directory in the fabric's home.
    pub fn show_view(
        &mut self,
        node_settings: &NodeSettings,
        devices: &[String],
        with_counters: bool,
    ) -> Result<String, Failure> {
        let devices = self.subnet.devices_of(&node_settings.node, devices)?;
        self.join_node(node_settings, false)?;
        let adapters: Vec<_> = devices
            .iter()
            .map(|name| self.adapter(&node_settings.node, name))
            .collect::<Result<_, _>>()?;
        if with_counters {
            self.write_counters_of(&adapters)?;
        }
        self.subnet.sysfs_tree(&self.home, &adapters)
    }
}
