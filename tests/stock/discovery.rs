//! ibv_devices, ibv_devinfo, ibv_asyncwatch, iproute2's rdma, and the vendors' libraries.

use serde_json::Value;

use crate::support::{Fabric, Port, wait_until};

/// The value on ibv_devinfo's `NAME: VALUE` line.
#[track_caller]
fn field<'a>(info: &'a str, name: &str) -> &'a str {
    let value = info.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(':'));
    value.unwrap_or_else(|| panic!("no field {name}")).trim()
}

#[track_caller]
fn number(info: &str, name: &str) -> u64 {
    let value = field(info, name);
    value.strip_prefix("0x").map_or(value.parse(), |hex| u64::from_str_radix(hex, 16)).unwrap()
}

/// The names and GUIDs that ibv_devices lists.
fn devices(fabric: &Fabric, options: &str) -> Vec<(String, u64)> {
    let listing = fabric.ok(&format!("run {options} -- ibv_devices"));
    let rows = listing.lines().skip(2).map(|row| row.trim().split_once('\t').unwrap());
    rows.map(|(name, guid)| (name.trim().to_owned(), u64::from_str_radix(guid, 16).unwrap()))
        .collect()
}

#[test]
fn ibv_devices_lists_the_default_adapter() {
    let listed = devices(&Fabric::new(), "");
    assert!(matches!(&listed[..], [(name, 1..)] if name == "softib0"), "{listed:?}");
}

#[test]
fn ibv_devices_lists_named_adapters() {
    let [first, second] = &devices(&Fabric::new(), "--device mthca0,mlx5_1")[..] else {
        panic!("not two adapters");
    };
    assert_eq!([&first.0, &second.0], ["mthca0", "mlx5_1"]);
    assert_ne!(first.1, second.1);
}

#[test]
fn ibv_devinfo_shows_an_active_port_and_a_modern_adapters_limits() {
    let info = Fabric::new().ok("run -- ibv_devinfo -v");
    assert_eq!(field(&info, "hca_id"), "softib0");
    assert_eq!(field(&info, "state"), "PORT_ACTIVE (4)");
    assert_eq!(field(&info, "phys_state"), "LINK_UP (5)");
    assert_eq!(field(&info, "active_mtu"), "4096 (5)");
    assert_eq!(field(&info, "atomic_cap"), "ATOMIC_HCA (1)");
    for (name, least) in [
        ("max_qp_wr", 32_768),
        ("max_srq_wr", 32_768),
        ("max_cqe", 4_000_000),
        ("max_sge", 30),
        ("max_qp_rd_atom", 16),
        ("max_msg_sz", 1 << 31),
        ("pkey_tbl_len", 1),
    ] {
        assert!(number(&info, name) >= least, "{name} is {}", field(&info, name));
    }
}

#[test]
fn ibv_devinfo_shows_each_links_addresses() {
    for (link, layer, has_lid, has_ip) in [
        ("any", "InfiniBand", true, true),
        ("ib", "InfiniBand", true, false),
        ("roce", "Ethernet", false, true),
    ] {
        let info = Fabric::new().ok(&format!("run --link {link} -- ibv_devinfo -v"));
        assert_eq!(field(&info, "link_layer"), layer, "{info}");
        assert_eq!(number(&info, "port_lid") != 0, has_lid, "{info}");
        assert!(field(&info, "GID[  0]").starts_with("fe80:"), "{info}");
        if has_ip {
            // The notation depends on the GID's type.
            let gid = field(&info, "GID[  1]");
            let prefixes = ["::ffff:", "0000:0000:0000:0000:0000:ffff:"];
            assert!(prefixes.iter().any(|prefix| gid.starts_with(prefix)), "{info}");
        }
    }
}

#[test]
fn nodes_have_their_own_guid_and_lid() {
    let fabric = Fabric::new();
    fabric.ok("up");
    let [a, b] = ["a", "b"].map(|node| fabric.ok(&format!("run --node {node} -- ibv_devinfo")));
    assert_ne!(field(&a, "node_guid"), field(&b, "node_guid"));
    assert_ne!(field(&a, "port_lid"), field(&b, "port_lid"));
}

#[test]
fn ibv_asyncwatch_waits_in_silence_while_others_come_and_go() {
    let fabric = Fabric::new();
    let mut watcher = fabric.start("run -- ibv_asyncwatch");
    watcher.wait_for_output("softib0: async event FD ");
    fabric.ok("run -- ibv_devinfo");
    assert!(watcher.is_running());
    assert_eq!(watcher.stdout().lines().count(), 1);
    assert_eq!(watcher.stderr(), "");
}

#[test]
fn require_traffic_fails_a_program_that_only_looks() {
    let output = Fabric::new().start("run --require-traffic -- ibv_devices").finish();
    assert!(output.stdout.contains("softib0"), "{output:?}");
    assert!(!output.status.success(), "{output:?}");
}

#[test]
fn every_vendors_library_loads_and_disowns_the_device() {
    let fabric = Fabric::new();
    let libraries = ["-Wl,-z,now", "-libverbs", "-lmlx4", "-lmana", "-ldl"];
    let program = fabric.compile_with("tests/stock/vendors.c", &libraries);
    let script = format!("{program} $(dirname $(cc -print-file-name=libmana.so))/libibverbs/*.so");
    let output = fabric.spawn(fabric.softib("run -- sh -c").arg(script)).success();
    assert_eq!((&*output.stdout, &*output.stderr), ("softib0\n", ""));
}

#[track_caller]
fn rdma(fabric: &Fabric, line: &str) -> Value {
    let output = fabric.start(&format!("run -- rdma -j -d {line}")).success();
    assert_eq!(output.stderr, "");
    serde_json::from_str(&output.stdout).unwrap()
}

#[test]
fn rdma_link_and_dev_agree_with_ibv_devinfo() {
    for (link, has_lid, has_interface) in [("ib", true, false), ("roce", false, true)] {
        let fabric = Fabric::new();
        fabric.ok(&format!("up --link {link}"));
        let info = fabric.ok("run -- ibv_devinfo");
        let (device, port) = (&rdma(&fabric, "dev")[0], &rdma(&fabric, "link show softib0/1")[0]);
        assert_eq!(device["ifname"], "softib0");
        assert_eq!(device["node_guid"], field(&info, "node_guid"));
        assert_eq!([&port["state"], &port["physical_state"]], ["ACTIVE", "LINK_UP"]);
        assert_eq!(port["lid"].as_u64(), has_lid.then(|| number(&info, "port_lid")));
        assert_eq!(port["netdev"].is_string(), has_interface);
        assert!(fabric.ok("run -- rdma system").starts_with("netns shared"));
    }
}

#[test]
fn rdma_resource_and_statistic_show_another_programs_work() {
    let (fabric, port) = (Fabric::new(), Port::free());
    fabric.ok("up");
    let pingpong = format!("run -- ibv_rc_pingpong -e -n 10 -s 1000 -p {port}");
    let mut server = fabric.start(&pingpong);
    server.wait_until_listening(&port);
    let summary = &rdma(&fabric, "resource")[0];
    assert_eq!(
        ["pd", "cq", "qp", "mr", "ctx", "srq"].map(|kind| &summary[kind]),
        [1, 1, 1, 1, 1, 0]
    );
    let qp = &rdma(&fabric, "resource show qp")[0];
    assert_eq!([&qp["type"], &qp["state"], &qp["comm"]], ["RC", "INIT", "ibv_rc_pingpong"]);
    assert_eq!(rdma(&fabric, "resource show mr")[0]["mrlen"], 1000);
    let pd = &rdma(&fabric, &format!("resource show pd dev softib0 pdn {}", qp["pdn"]))[0];
    assert_eq!(pd["users"], 2);

    fabric.ok(&format!("{pingpong} 127.0.0.1"));
    server.success();
    assert_eq!(rdma(&fabric, "statistic show")[0]["requests_completed"], 20);

    let _listener = fabric.start("run -- rping -s -a 0.0.0.0 -p 7000");
    wait_until("the listener to show", || {
        let id = &rdma(&fabric, "resource show cm_id")[0];
        id["state"] == "LISTEN" && id["src-addr"] == "0.0.0.0:7000"
    });
}

#[test]
fn netlink_serves_libnl_and_plain_sockets_also_behind_libsdp() {
    let fabric = Fabric::new();
    let libraries = ["-isystem/usr/include/libnl3", "-lnl-3", "-libverbs"];
    let program = fabric.compile_with("tests/stock/netlink.c", &libraries);
    for launcher in ["run", "sdp"] {
        assert_eq!(fabric.ok(&format!("{launcher} --device x,y -- {program}")), "x\ny\n");
    }
}

#[test]
fn a_vendors_library_of_a_future_release_loads() {
    let script = r#"
        mkdir future; export LD_LIBRARY_PATH=$PWD/future
        names='verbs_register_driver_99 ibv_cmd_one ibv_cmd_two'
        printf 'void %s(void) {}\n' $names >verbs.c
        echo 'IBVERBS_PRIVATE_99 { *; };' >verbs.map
        cc -shared verbs.c -Wl,-soname,libibverbs.so.1,--version-script,verbs.map -o future/libibverbs.so.1
        printf 'void %s(void);\n' $names >vendor.c
        echo '__attribute__((constructor)) void start(void) { verbs_register_driver_99(); }
              void unused(void) { ibv_cmd_one(); ibv_cmd_two(); }' >>vendor.c
        cc -shared -fPIC vendor.c future/libibverbs.so.1 -Wl,-z,now -o future/libvendor.so
        echo 'int main(void) { return 0; }' | cc -xc - -Lfuture -Wl,--no-as-needed -lvendor -o program
        ./softib run --fabric "$0" -- sh -ec './program; grep -F [stack] /proc/self/maps'"#;
    let fabric = Fabric::new();
    let output =
        fabric.spawn(fabric.command("sh").args(["-ec", script]).arg(fabric.dir())).success();
    assert!(output.stdout.contains(" rw-p ") && output.stderr.is_empty(), "{output:?}");
}
