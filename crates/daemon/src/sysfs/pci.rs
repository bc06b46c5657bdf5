//! The PCI function that an adapter appears to be.

use std::{fs, io};

use softib_control::AdapterInfo;
use softib_transport::Link;

use super::Directory;

/// No real bus is likely to have this number, so the library's path shim claims all of it.
const DOMAIN: &str = "5f1b";
const DRIVER: &str = "softib";
const VENDOR: u16 = AdapterInfo::VENDOR_ID as u16;
const DEVICE: u16 = AdapterInfo::PART_ID as u16;
const ETHERNET_CONTROLLER: u32 = 0x02_00_00;
const INFINIBAND_CONTROLLER: u32 = 0x02_07_00;
/// Six base addresses and a ROM, none of which it has.
const RESOURCES: usize = 7;

/// Where an adapter is: alone on a bus of its own.
pub struct Slot {
    bus: String,
    pub address: String,
    /// The function's directory, relative to `/sys`.
    pub function: String,
}

impl Slot {
    pub fn new(index: u32) -> Self {
        let bus = format!("{DOMAIN}:{index:02x}");
        let address = format!("{bus}:00.0");
        Self { function: format!("devices/pci{bus}/{address}"), bus, address }
    }

    pub fn write(&self, sys: &Directory, link: Link) -> io::Result<()> {
        let Self { bus, address, function } = self;
        let class = if link == Link::Roce { ETHERNET_CONTROLLER } else { INFINIBAND_CONTROLLER };
        let dir = sys.join(function);
        write_identity(&dir, address, class)?;
        write_surroundings(&dir)?;
        dir.link("subsystem", "../../../bus/pci")?;
        dir.link("driver", &format!("../../../bus/pci/drivers/{DRIVER}"))?;

        let bus_directory = format!("devices/pci{bus}/pci_bus/{bus}");
        sys.link(&format!("{bus_directory}/device"), "../..")?;
        sys.link(&format!("class/pci_bus/{bus}"), &format!("../../{bus_directory}"))?;
        sys.link(
            &format!("bus/pci/drivers/{DRIVER}/{address}"),
            &format!("../../../../{function}"),
        )?;
        sys.link(&format!("bus/pci/devices/{address}"), &format!("../../../{function}"))
    }
}

fn write_identity(dir: &Directory, address: &str, class: u32) -> io::Result<()> {
    for prefix in ["", "subsystem_"] {
        dir.file(&format!("{prefix}vendor"), format!("{VENDOR:#06x}"))?;
        dir.file(&format!("{prefix}device"), format!("{DEVICE:#06x}"))?;
    }
    dir.file("class", format!("{class:#08x}"))?;
    dir.file("revision", "0x00")?;
    dir.bytes("config", &configuration_space(class))?;

    let [_, base, subclass, interface] = class.to_be_bytes();
    let alias = format!(
        "pci:v{VENDOR:08X}d{DEVICE:08X}sv{VENDOR:08X}sd{DEVICE:08X}\
         bc{base:02X}sc{subclass:02X}i{interface:02X}"
    );
    dir.file("modalias", &alias)?;
    let id = format!("{VENDOR:04X}:{DEVICE:04X}");
    let event = format!(
        "DRIVER={DRIVER}\nPCI_CLASS={class:X}\nPCI_ID={id}\nPCI_SUBSYS_ID={id}\n\
         PCI_SLOT_NAME={address}\nMODALIAS={alias}"
    );
    dir.file("uevent", event)
}

/// A type 0 header, and no capabilities.
fn configuration_space(class: u32) -> [u8; 256] {
    const BUS_MASTER: u32 = 1 << 2;
    let id = u32::from(DEVICE) << 16 | u32::from(VENDOR);
    let mut space = [0; 256];
    for (offset, value) in [(0x00, id), (0x04, BUS_MASTER), (0x08, class << 8), (0x2c, id)] {
        space[offset..][..4].copy_from_slice(&value.to_le_bytes());
    }
    space
}

fn write_surroundings(dir: &Directory) -> io::Result<()> {
    dir.file("enable", 1)?;
    dir.file("irq", 0)?;
    dir.file("resource", vec![format!("{0:#018x} {0:#018x} {0:#018x}", 0); RESOURCES].join("\n"))?;
    // Some programs cap their estimate of the port's bandwidth by the slot's.
    for kind in ["current", "max"] {
        dir.file(&format!("{kind}_link_speed"), "16.0 GT/s PCIe")?;
        dir.file(&format!("{kind}_link_width"), 16)?;
    }
    // The adapter is equally near to every processor.
    let cpus = possible_cpus();
    dir.file("numa_node", -1)?;
    dir.file("local_cpus", cpu_mask(cpus))?;
    dir.file("local_cpulist", if cpus == 1 { "0".into() } else { format!("0-{}", cpus - 1) })
}

/// The machine's count, not this process's: programs may have another affinity than the daemon.
fn possible_cpus() -> usize {
    let list = fs::read_to_string("/sys/devices/system/cpu/possible").unwrap_or_default();
    match list.trim_end().rsplit(['-', ',']).next().map(str::parse::<usize>) {
        Some(Ok(last)) => last + 1,
        _ => std::thread::available_parallelism().map_or(1, usize::from),
    }
}

/// The lowest `count` bits, as 32-bit words in hexadecimal with the highest first.
fn cpu_mask(count: usize) -> String {
    let full_words = (count - 1) / 32;
    let highest = u32::MAX >> (32 * (full_words + 1) - count);
    format!("{highest:x}{}", ",ffffffff".repeat(full_words))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_masks_break_at_32_bits() {
        assert_eq!(
            [1, 2, 32, 33, 64].map(cpu_mask),
            ["1", "3", "ffffffff", "1,ffffffff", "ffffffff,ffffffff"]
        );
    }
}
