//! The character devices in `/dev/infiniband`.

use std::io;

use softib_control::AdapterInfo;
use softib_transport::Link;

use super::Directory;

pub const VERBS_ABI: u32 = 6;
pub const MAD_ABI: u32 = 5;
const PROVIDER_ABI: u32 = 1;
const CM_ABI: u32 = 4;
const INFINIBAND_MAJOR: u32 = 231;
const MISC_MAJOR: u32 = 10;
const MAD_CLASS: &str = "infiniband_mad";

/// A character device.
pub struct Node {
    /// Its name without the number.
    pub kind: &'static str,
    pub name: String,
    /// Its directory in `/sys/class`.
    pub class: &'static str,
    pub major: u32,
    pub minor: u32,
    pub abi: u32,
}

impl Node {
    pub fn rdma_cm() -> Self {
        let kind = "rdma_cm";
        // Linux takes whichever minor is free.
        Self { kind, name: kind.into(), class: "misc", major: MISC_MAJOR, minor: 58, abi: CM_ABI }
    }

    pub fn of_adapter(index: u32, info: &AdapterInfo) -> Vec<Self> {
        let node = |kind, class, first_minor, abi| {
            let (name, minor) = (format!("{kind}{index}"), first_minor + index);
            Self { kind, name, class, major: INFINIBAND_MAJOR, minor, abi }
        };
        let mut nodes = vec![
            node("uverbs", "infiniband_verbs", 192, PROVIDER_ABI),
            node("umad", MAD_CLASS, 0, MAD_ABI),
        ];
        if info.port.link != Link::Roce {
            nodes.push(node("issm", MAD_CLASS, 64, MAD_ABI));
        }
        nodes
    }

    /// Writes the device, and its attributes in `dir`.
    pub(super) fn write(&self, tree: &Directory, dir: &Directory) -> io::Result<()> {
        let Self { name, major, minor, .. } = self;
        match self.class {
            MAD_CLASS => dir.file("port", 1)?,
            _ => dir.file("abi_version", self.abi)?,
        }
        dir.file("dev", format!("{major}:{minor}"))?;
        dir.file("uevent", format!("MAJOR={major}\nMINOR={minor}\nDEVNAME=infiniband/{name}"))?;
        // Programs only check that this is a character device that they may read and write.
        tree.link(&format!("dev/infiniband/{name}"), "/dev/null")
    }
}
