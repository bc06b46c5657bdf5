//! Writes the tree that programs see in place of an adapter's `/sys` and `/dev` entries.
//!
//! Under its root the tree mirrors the real paths, and its files are in the kernel's formats.

use std::fmt::Display;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use softib_adapter::control::{AdapterInfo, Condition, PortCounters};
use softib_subnet::Rate;
use softib_transport::{Link, Port};
use softib_wire::smp::{physical_state, port_state};

/// No real bus is likely to have this number, so the library's path shim claims all of it.
const PCI_DOMAIN: &str = "5f1b";

/// What the tree says about one adapter, which has one port.
pub struct AdapterView<'a> {
    /// The N of `uverbsN`, which is also the adapter's PCI bus.
    pub index: u32,
    pub info: &'a AdapterInfo,
    pub description: String,
    pub rate: Rate,
}

/// Writes the tree, creating `root` if need be.
///
/// Calling it again adds adapters and updates values, each file atomically.
pub fn write_tree(root: &Path, adapters: &[AdapterView]) -> io::Result<()> {
    let tree = Directory { root, path: root.to_owned() };
    fs::create_dir_all(root.join("sys/class/infiniband"))?;
    fs::create_dir_all(root.join("dev/infiniband"))?;
    tree.file("sys/class/infiniband_verbs/abi_version", 6)?;
    tree.file("sys/class/infiniband_mad/abi_version", 5)?;
    adapters.iter().try_for_each(|adapter| write_adapter(&tree, adapter))
}

fn write_adapter(tree: &Directory, adapter: &AdapterView) -> io::Result<()> {
    let name = file_name(&adapter.info.name)?;
    let [uverbs, umad, issm] =
        ["uverbs", "umad", "issm"].map(|kind| format!("{kind}{}", adapter.index));
    // Each with its class, and the first minor number of its kind.
    let nodes = [
        ("infiniband_verbs", uverbs, 192),
        ("infiniband_mad", umad, 0),
        ("infiniband_mad", issm, 64),
    ];
    let nodes = &nodes[..if adapter.info.port.link == Link::Roce { 2 } else { 3 }];
    if adapter.info.condition == Condition::Removed {
        let remove = |link: String| _ = fs::remove_file(tree.path.join(link));
        remove(format!("sys/class/infiniband/{name}"));
        for (class, node, _) in nodes {
            remove(format!("sys/class/{class}/{node}"));
            remove(format!("dev/infiniband/{node}"));
        }
        return Ok(());
    }
    let bus = format!("{PCI_DOMAIN}:{:02x}", adapter.index);
    let address = format!("{bus}:00.0");
    let bridge = format!("devices/pci{bus}");
    let function = format!("{bridge}/{address}");

    let sys = tree.join("sys");
    write_pci_function(&sys.join(&function), adapter)?;
    sys.link(&format!("bus/pci/devices/{address}"), &format!("../../../{function}"))?;
    sys.link(&format!("{bridge}/pci_bus/{bus}/device"), "../..")?;
    sys.link(&format!("class/pci_bus/{bus}"), &format!("../../{bridge}/pci_bus/{bus}"))?;

    let device = format!("{function}/infiniband/{name}");
    write_device(&sys.join(&device), adapter)?;
    write_port(&sys.join(&device).join("ports/1"), adapter)?;
    write_counters(tree.root, (adapter.index, name), &PortCounters::default())?;
    let enter = |class: &str, entry: &str| {
        let path = format!("{function}/{class}/{entry}");
        sys.join(&path).link("device", &format!("../../../{address}"))?;
        sys.join(&path).link("subsystem", &format!("../../../../../class/{class}"))?;
        sys.link(&format!("class/{class}/{entry}"), &format!("../../{path}"))
    };
    for (class, node, minor) in nodes {
        let dir = sys.join(&format!("{function}/{class}/{node}"));
        dir.file("ibdev", name)?;
        dir.file(if *class == "infiniband_mad" { "port" } else { "abi_version" }, 1)?;
        dir.file("dev", format!("231:{}", minor + u64::from(adapter.index)))?;
        // Programs only check that this is a character device that they may read and write.
        tree.link(&format!("dev/infiniband/{node}"), "/dev/null")?;
        enter(class, node)?;
    }
    // This link comes last, so that an adapter appears complete.
    enter("infiniband", name)
}

/// For an adapter whose port has changed.
pub fn update_port(root: &Path, adapter: &AdapterView) -> io::Result<()> {
    write_port(&port_directory(root, (adapter.index, &adapter.info.name)), adapter)
}

fn port_directory<'a>(root: &'a Path, (index, name): (u32, &str)) -> Directory<'a> {
    let bus = format!("{PCI_DOMAIN}:{index:02x}");
    let path = root.join(format!("sys/devices/pci{bus}/{bus}:00.0/infiniband/{name}/ports/1"));
    Directory { root, path }
}

fn write_pci_function(dir: &Directory, adapter: &AdapterView) -> io::Result<()> {
    dir.file("vendor", format!("{:#06x}", AdapterInfo::VENDOR_ID & 0xffff))?;
    dir.file("device", format!("{:#06x}", AdapterInfo::PART_ID & 0xffff))?;
    dir.file("class", if adapter.info.port.link == Link::Roce { "0x020000" } else { "0x020700" })?;
    // Some programs cap their estimate of the port's bandwidth by the slot's.
    for kind in ["current", "max"] {
        dir.file(&format!("{kind}_link_speed"), "16.0 GT/s PCIe")?;
        dir.file(&format!("{kind}_link_width"), 16)?;
    }
    // The adapter is equally near to every processor.
    let cpus = possible_cpus();
    dir.file("numa_node", -1)?;
    dir.file("local_cpus", cpu_mask(cpus))?;
    dir.file("local_cpulist", if cpus == 1 { "0".into() } else { format!("0-{}", cpus - 1) })?;
    if let Some((interface, _)) = &adapter.info.interface {
        let interface = file_name(interface)?;
        dir.link(&format!("net/{interface}"), &format!("/sys/class/net/{interface}"))?;
    }
    Ok(())
}

fn write_device(dir: &Directory, adapter: &AdapterView) -> io::Result<()> {
    dir.file("node_type", "1: CA")?;
    dir.file("node_guid", colon_groups(&adapter.info.node_guid.to_be_bytes()))?;
    dir.file("sys_image_guid", colon_groups(&adapter.info.system_guid.to_be_bytes()))?;
    dir.file("node_desc", &adapter.description)?;
    dir.file("fw_ver", AdapterInfo::FIRMWARE)?;
    dir.file("hca_type", "softib")?;
    dir.file("board_id", "softib")?;
    dir.file("hw_rev", 0)?;
    dir.file("uevent", format!("NAME={}", adapter.info.name))
}

fn write_port(dir: &Directory, &AdapterView { info, rate, .. }: &AdapterView) -> io::Result<()> {
    let AdapterInfo { port, state, .. } = info;
    dir.file("rate", rate.in_words())?;
    dir.file("link_layer", info.link_layer())?;
    dir.file("lid", format!("{:#x}", port.lid))?;
    dir.file("lid_mask_count", port.lmc)?;
    dir.file("sm_lid", format!("{:#x}", state.sm_lid))?;
    dir.file("sm_sl", state.sm_sl)?;
    dir.file("cap_mask", format!("{:#010x}", state.capabilities))?;
    for (index, pkey) in port.pkeys().iter().enumerate() {
        dir.file(&format!("pkeys/{index}"), format!("{pkey:#06x}"))?;
    }
    // Where the kernel's attribute refuses to be read, ours is absent.
    fs::create_dir_all(dir.path.join("gid_attrs/ndevs"))?;
    for index in 0..Port::GID_TABLE_LENGTH {
        dir.file(&format!("gids/{index}"), colon_groups(&port.gid(index).unwrap_or_default().0))?;
        let interface = info.interface.as_ref().filter(|_| info.is_ip_based(index));
        if port.gid(index).is_some() {
            let kind = if interface.is_some() { "RoCE v2" } else { "IB/RoCE v1" };
            dir.file(&format!("gid_attrs/types/{index}"), kind)?;
        }
        if let Some((interface, _)) = interface {
            dir.file(&format!("gid_attrs/ndevs/{index}"), interface)?;
        }
    }
    // Last, because a script that waits for a state then reads the rest.
    dir.file(
        "phys_state",
        format!("{}: {}", state.physical, physical_state::name(state.physical)),
    )?;
    dir.file("state", format!("{}: {}", state.logical, port_state::name(state.logical)))
}

/// The names under `hw_counters` are mlx5's, where it has the counter.
pub fn write_counters(
    root: &Path,
    (index, name): (u32, &str),
    counters: &PortCounters,
) -> io::Result<()> {
    let port = port_directory(root, (index, name));
    [
        // These two count four-byte words.
        ("counters/port_xmit_data", counters.sent_bytes / 4),
        ("counters/port_rcv_data", counters.received_bytes / 4),
        ("counters/port_xmit_packets", counters.sent_packets),
        ("counters/port_rcv_packets", counters.received_packets),
        ("counters/link_downed", counters.link_downed),
        ("hw_counters/requests_completed", counters.requests_completed),
        ("hw_counters/requests_served", counters.requests_served),
        ("hw_counters/rnr_waits", counters.rnr_waits),
        ("hw_counters/rnr_wait_ns", counters.rnr_wait_ns),
        ("hw_counters/req_cqe_error", counters.send_errors),
        ("hw_counters/resp_cqe_error", counters.receive_errors),
        ("hw_counters/flushes", counters.flushes),
        ("hw_counters/req_transport_retries_exceeded", counters.retries_exhausted),
        ("hw_counters/req_rnr_retries_exceeded", counters.rnr_retries_exhausted),
        ("hw_counters/cq_overruns", counters.cq_overruns),
    ]
    .into_iter()
    .try_for_each(|(file, value)| port.file(file, value))
}

/// A place in the tree. Directories are made when something is put in them.
struct Directory<'a> {
    root: &'a Path,
    path: PathBuf,
}

impl Directory<'_> {
    fn join(&self, relative: &str) -> Self {
        Self { root: self.root, path: self.path.join(relative) }
    }

    fn file(&self, relative: &str, value: impl Display) -> io::Result<()> {
        let text = format!("{value}\n");
        // Far quicker than replacing it, and a subnet manager's every step gets here.
        if fs::read(self.path.join(relative)).is_ok_and(|old| old == text.as_bytes()) {
            return Ok(());
        }
        self.place(relative, |draft| {
            fs::write(draft, text)?;
            fs::set_permissions(draft, Permissions::from_mode(0o444))
        })
    }

    fn link(&self, relative: &str, target: &str) -> io::Result<()> {
        self.place(relative, |draft| symlink(target, draft))
    }

    /// Has `create` make an entry where programs cannot see it, and moves that into place.
    fn place(
        &self,
        relative: &str,
        create: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let (draft, path) = (self.root.join("draft"), self.path.join(relative));
        fs::create_dir_all(path.parent().unwrap_or(self.root))?;
        // An earlier failure may have left one; if it cannot be removed, `create` says why.
        let _ = fs::remove_file(&draft);
        create(&draft)?;
        fs::rename(draft, path)
    }
}

fn file_name(name: &str) -> io::Result<&str> {
    if matches!(name, "" | "." | "..") || name.contains('/') {
        let reason = format!("{name:?} cannot be the name of a device");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, reason));
    }
    Ok(name)
}

/// `fe80:0000:...`, the form of GUIDs and GIDs.
fn colon_groups(bytes: &[u8]) -> String {
    let groups = bytes.chunks_exact(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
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
    use std::net::Ipv4Addr;
    use std::os::unix::fs::FileTypeExt;

    use softib_adapter::control::PortState;
    use softib_wire::Gid;

    use super::*;

    fn adapter(name: &str, lid: u16) -> AdapterInfo {
        let ip_gid = Some(Gid::from_ipv4(Ipv4Addr::LOCALHOST));
        AdapterInfo {
            name: name.into(),
            node_guid: 0x0002_c903_0000_00ab,
            system_guid: 0x0002_c903_0000_00aa,
            port: Port { lid, ip_gid, ..Port::new(Link::Any, 1) },
            state: PortState { capabilities: 1 << 16, ..PortState::default() },
            condition: Condition::Active,
            interface: Some(("lo".into(), 1)),
        }
    }

    fn write(root: &Path, adapters: &[AdapterInfo]) -> io::Result<()> {
        let view = |(index, info)| AdapterView {
            index,
            info,
            description: "a node".into(),
            rate: Rate::default(),
        };
        write_tree(root, &(0..).zip(adapters).map(view).collect::<Vec<_>>())
    }

    #[test]
    fn attributes_have_the_kernels_formats() {
        let root = tempfile::tempdir().unwrap();
        write(root.path(), &[adapter("mthca0", 26)]).unwrap();
        let device = root.path().join("sys/class/infiniband/mthca0");
        for (file, value) in [
            ("node_guid", "0002:c903:0000:00ab"),
            ("ports/1/lid", "0x1a"),
            ("ports/1/sm_lid", "0x0"),
            ("ports/1/cap_mask", "0x00010000"),
            ("ports/1/pkeys/1", "0x0000"),
            ("ports/1/gids/1", "0000:0000:0000:0000:0000:ffff:7f00:0001"),
            ("ports/1/gid_attrs/types/0", "IB/RoCE v1"),
            ("ports/1/gid_attrs/types/1", "RoCE v2"),
            ("ports/1/gid_attrs/ndevs/1", "lo"),
            ("ports/1/rate", "100 Gb/sec (4X EDR)"),
            ("device/vendor", "0x51b0"),
            ("subsystem/../infiniband_mad/issm0/port", "1"),
            ("../../numa_node", "-1"),
            ("subsystem/../infiniband_verbs/uverbs0/ibdev", "mthca0"),
            ("subsystem/../pci_bus/5f1b:00/../../5f1b:00:00.0/class", "0x020700"),
            ("subsystem/../../bus/pci/devices/5f1b:00:00.0/max_link_width", "16"),
        ] {
            assert_eq!(
                fs::read_to_string(device.join(file)).unwrap(),
                format!("{value}\n"),
                "{file}"
            );
        }
        assert!(!device.join("ports/1/gid_attrs/types/2").exists());
        let node = fs::metadata(root.path().join("dev/infiniband/uverbs0")).unwrap();
        assert!(node.file_type().is_char_device());
    }

    #[test]
    fn a_second_call_adds_and_updates() {
        let root = tempfile::tempdir().unwrap();
        write(root.path(), &[adapter("a", 0)]).unwrap();
        write(root.path(), &[adapter("a", 3), adapter("b", 1)]).unwrap();
        let class = root.path().join("sys/class/infiniband");
        assert_eq!(fs::read_dir(&class).unwrap().count(), 2);
        assert_eq!(fs::read_to_string(class.join("a/ports/1/lid")).unwrap(), "0x3\n");
    }

    #[test]
    fn a_name_must_be_one_path_component() {
        let root = tempfile::tempdir().unwrap();
        for name in ["", "..", "a/b"] {
            let error = write(root.path(), &[adapter(name, 0)]).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
        }
    }

    #[test]
    fn cpu_masks_break_at_32_bits() {
        assert_eq!(
            [1, 2, 32, 33, 64].map(cpu_mask),
            ["1", "3", "ffffffff", "1,ffffffff", "ffffffff,ffffffff"]
        );
    }
}
