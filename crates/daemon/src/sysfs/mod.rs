//! Writes the tree that programs see in place of an adapter's `/sys` and `/dev` entries.
//!
//! Under its root the tree mirrors the real paths, and its files are in the kernel's formats.

mod directory;
mod node;
mod pci;

use std::path::Path;
use std::{fs, io};

use softib_control::{AdapterInfo, Condition, PortCounters};
use softib_subnet::Rate;
use softib_transport::Port;
use softib_wire::smp::{physical_state, port_state};

use directory::Directory;
pub use node::Node;

/// Of the standard counters, those of errors and delays that no software link has.
const IDLE_COUNTERS: [&str; 12] = [
    "symbol_error",
    "link_error_recovery",
    "port_rcv_errors",
    "port_rcv_remote_physical_errors",
    "port_rcv_switch_relay_errors",
    "port_xmit_discards",
    "port_xmit_constraint_errors",
    "port_rcv_constraint_errors",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "VL15_dropped",
    "port_xmit_wait",
];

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
    tree.file("sys/class/infiniband_verbs/abi_version", node::VERBS_ABI)?;
    tree.file("sys/class/infiniband_mad/abi_version", node::MAD_ABI)?;
    write_rdma_cm(&tree)?;
    // Backwards, so that an interface which several share leads to the first.
    adapters.iter().rev().try_for_each(|adapter| write_adapter(&tree, adapter))
}

fn write_rdma_cm(tree: &Directory) -> io::Result<()> {
    let path = "devices/virtual/misc/rdma_cm";
    let dir = tree.join("sys").join(path);
    Node::rdma_cm().write(tree, &dir)?;
    dir.link("subsystem", "../../../../class/misc")?;
    tree.link("sys/class/misc/rdma_cm", &format!("../../{path}"))
}

fn write_adapter(tree: &Directory, adapter: &AdapterView) -> io::Result<()> {
    let name = file_name(&adapter.info.name)?;
    let nodes = Node::of_adapter(adapter.index, adapter.info);
    if adapter.info.condition == Condition::Removed {
        let remove = |link: String| _ = fs::remove_file(tree.path.join(link));
        remove(format!("sys/class/infiniband/{name}"));
        for Node { class, name, .. } in nodes {
            remove(format!("sys/class/{class}/{name}"));
            remove(format!("dev/infiniband/{name}"));
        }
        return Ok(());
    }
    let (sys, slot) = (tree.join("sys"), pci::Slot::new(adapter.index));
    let pci::Slot { function, address, .. } = &slot;
    slot.write(&sys, adapter.info.port.link)?;
    if let Some((interface, _)) = &adapter.info.interface {
        let net = format!("class/net/{}", file_name(interface)?);
        sys.link(&format!("{function}/net/{interface}"), &format!("/sys/{net}"))?;
        sys.link(&format!("{net}/device"), &format!("../../../{function}"))?;
        sys.link(
            &format!("devices/virtual/net/{interface}/device"),
            &format!("../../../../{function}"),
        )?;
    }

    let device = sys.join(&format!("{function}/infiniband/{name}"));
    write_device(&device, adapter)?;
    write_port(&device.join("ports/1"), adapter)?;
    write_counters(tree.root, (adapter.index, name), &PortCounters::default())?;
    for counter in IDLE_COUNTERS {
        device.file(&format!("ports/1/counters/{counter}"), 0)?;
    }
    let enter = |class: &str, entry: &str| {
        let path = format!("{function}/{class}/{entry}");
        sys.join(&path).link("device", &format!("../../../{address}"))?;
        sys.join(&path).link("subsystem", &format!("../../../../../class/{class}"))?;
        sys.link(&format!("class/{class}/{entry}"), &format!("../../{path}"))
    };
    for node in nodes {
        let dir = sys.join(&format!("{function}/{}/{}", node.class, node.name));
        dir.file("ibdev", name)?;
        node.write(tree, &dir)?;
        enter(node.class, &node.name)?;
    }
    // This link comes last, so that an adapter appears complete.
    enter("infiniband", name)
}

/// For an adapter whose port has changed.
pub fn update_port(root: &Path, adapter: &AdapterView) -> io::Result<()> {
    write_port(&port_directory(root, (adapter.index, &adapter.info.name)), adapter)
}

fn port_directory<'a>(root: &'a Path, (index, name): (u32, &str)) -> Directory<'a> {
    let function = pci::Slot::new(index).function;
    Directory { root, path: root.join(format!("sys/{function}/infiniband/{name}/ports/1")) }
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

pub fn write_counters(
    root: &Path,
    (index, name): (u32, &str),
    counters: &PortCounters,
) -> io::Result<()> {
    let port = port_directory(root, (index, name));
    let standard = [
        // These two count four-byte words.
        ("counters/port_xmit_data", counters.sent_bytes / 4),
        ("counters/port_rcv_data", counters.received_bytes / 4),
        ("counters/port_xmit_packets", counters.sent_packets),
        ("counters/port_rcv_packets", counters.received_packets),
        ("counters/link_downed", counters.link_downed),
    ];
    for (file, value) in standard {
        port.file(file, value)?;
    }
    for (name, value) in driver_counters(counters) {
        port.file(&format!("hw_counters/{name}"), value)?;
    }
    Ok(())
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

/// The counters beyond the standard ones. The names are mlx5's, where it has the counter.
pub fn driver_counters(counters: &PortCounters) -> [(&'static str, u64); 10] {
    [
        ("requests_completed", counters.requests_completed),
        ("requests_served", counters.requests_served),
        ("rnr_waits", counters.rnr_waits),
        ("rnr_wait_ns", counters.rnr_wait_ns),
        ("req_cqe_error", counters.send_errors),
        ("resp_cqe_error", counters.receive_errors),
        ("flushes", counters.flushes),
        ("req_transport_retries_exceeded", counters.retries_exhausted),
        ("req_rnr_retries_exceeded", counters.rnr_retries_exhausted),
        ("cq_overruns", counters.cq_overruns),
    ]
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::os::unix::fs::FileTypeExt;

    use softib_control::PortState;
    use softib_transport::Link;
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
            ("device/modalias", "pci:v000051B0d00000001sv000051B0sd00000001bc02sc07i00"),
            ("device/driver/5f1b:00:00.0/revision", "0x00"),
            (
                "device/infiniband_verbs/uverbs0/uevent",
                "MAJOR=231\nMINOR=192\nDEVNAME=infiniband/uverbs0",
            ),
            ("subsystem/../misc/rdma_cm/abi_version", "4"),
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
}
