//! What ordinary tools see of /sys and /dev under `softib run`.

use std::collections::BTreeSet;

use crate::field;
use crate::support::{Fabric, Port};

/// Runs a script under `softib run OPTIONS`, with the first device's directory in `S`.
#[track_caller]
fn inside(fabric: &Fabric, options: &str, script: &str) -> String {
    let mut command = fabric.softib(&format!("run {options} -- bash -ec"));
    let output = fabric.spawn(command.arg(script).env("S", "/sys/class/infiniband/softib0"));
    let output = output.success();
    assert_eq!(output.stderr, "");
    output.stdout
}

#[test]
fn ibstatus_shows_an_active_port() {
    let status = inside(&Fabric::new(), "", "ibstatus");
    assert!(status.starts_with("Infiniband device 'softib0' port 1 status:"), "{status}");
    assert_eq!(field(&status, "state"), "4: ACTIVE");
    assert_eq!(field(&status, "link_layer"), "InfiniBand");
}

#[test]
fn ls_find_and_globs_list_only_this_nodes_adapters() {
    let fabric = Fabric::new();
    let _other = fabric.attach("--node other --device z");
    for script in [
        "ls /sys/class/infiniband",
        "ls -l /sys/class/infiniband/ | grep -o '[^/]*$' | tail -n 2",
        "find /sys/class/infiniband -mindepth 1 -printf '%f\\n' | sort",
        "basename -a /sys/class/infiniband/*",
        "cd /sys/class/infiniband; ls",
        "cat /sys/class/infiniband_verbs/uverbs*/ibdev",
    ] {
        assert_eq!(inside(&fabric, "--device x,y", script), "x\ny\n", "{script}");
    }
}

#[test]
fn the_device_link_leads_to_a_pci_function() {
    let script = "realpath $S/device; cat $(realpath $S/device)/local_cpus";
    let printed = inside(&Fabric::new(), "", script);
    let (path, cpus) = printed.trim().split_once('\n').unwrap();
    assert!(path.starts_with("/sys/devices/pci"), "{printed}");
    assert!(cpus.split(',').all(|word| u32::from_str_radix(word, 16).is_ok_and(|bits| bits > 0)));
}

#[test]
fn python_globs_and_resolves() {
    let script = r#"python3 -c '
import glob, os, pathlib
print(*glob.glob("/sys/class/infiniband/*/ports/*/state"))
device = os.path.realpath(os.environ["S"] + "/device")
print(device.startswith("/sys/devices/pci"), pathlib.Path(device, "numa_node").read_text())'"#;
    let expected = "/sys/class/infiniband/softib0/ports/1/state\nTrue -1\n\n";
    assert_eq!(inside(&Fabric::new(), "", script), expected);
}

#[test]
fn uverbs0_is_a_character_device() {
    let script = "node=/dev/infiniband/uverbs0; test -c $node; /usr/bin/test -r $node -a -w $node
                  ls /dev/infiniband";
    assert_eq!(inside(&Fabric::new(), "", script), "issm0\nrdma_cm\numad0\nuverbs0\n");
}

#[test]
fn the_files_agree_with_ibv_devinfo() {
    for link in ["any", "ib", "roce"] {
        let fabric = Fabric::new();
        fabric.ok(&format!("up --link {link}"));
        let info = fabric.ok("run ibv_devinfo -v");
        let read = |file: &str| inside(&fabric, "", &format!("cat $S/{file}")).trim().to_owned();
        for name in ["node_guid", "sys_image_guid", "fw_ver"] {
            assert_eq!(read(name), field(&info, name));
        }
        assert_eq!(read("ports/1/link_layer"), field(&info, "link_layer"));
        assert_eq!(read("ports/1/cap_mask"), field(&info, "port_cap_flags"));
        for (file, name) in [("ports/1/lid", "port_lid"), ("ports/1/sm_lid", "sm_lid")] {
            assert_eq!(read(file), format!("{:#x}", field(&info, name).parse::<u16>().unwrap()));
        }
        let gid = |text: &str| text.split(',').next().unwrap().parse::<std::net::Ipv6Addr>();
        assert_eq!(gid(&read("ports/1/gids/0")).unwrap(), gid(field(&info, "GID[  0]")).unwrap());
    }
}

#[test]
fn listings_gain_our_entries_and_keep_the_real_ones() {
    let fabric = Fabric::new();
    for (directory, ours) in [
        ("/sys/class", "infiniband infiniband_mad infiniband_verbs"),
        ("/sys/class/misc", "rdma_cm"),
        ("/sys/devices", "pci5f1b:00"),
        ("/sys/bus/pci/devices", "5f1b:00:00.0"),
        ("/sys/bus/pci/drivers", "softib"),
        ("/dev", "infiniband"),
    ] {
        let real = std::fs::read_dir(directory).into_iter().flatten();
        let mut names: BTreeSet<_> =
            real.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.extend(ours.split(' ').map(str::to_owned));
        // `ls -l` complains of an entry that it cannot examine.
        let listed = inside(&fabric, "", &format!("cd {directory}; ls -l >/dev/null; ls -A"));
        assert_eq!(listed.lines().collect::<Vec<_>>(), Vec::from_iter(&names), "{directory}");
    }
}

#[test]
fn every_way_through_libc_finds_the_adapter() {
    let fabric = Fabric::new();
    fabric.ok(&format!("run -- {}", fabric.compile("tests/command/walks.c")));
}

#[test]
fn find_walks_in_and_out_of_the_adapter() {
    let script = "find /sys/devices -mindepth 1 ! -path '*/pci5f1b*' -prune -o -name lid -print";
    let path = "/sys/devices/pci5f1b:00/5f1b:00:00.0/infiniband/softib0/ports/1/lid\n";
    assert_eq!(inside(&Fabric::new(), "", script), path);
}

#[test]
fn the_adapter_has_a_driver_an_interface_and_the_standard_counters() {
    let script = "basename $(realpath $S/device/driver)
                  ls /sys/class/net/$(ls $S/device/net)/device/infiniband
                  cat /sys/class/misc/rdma_cm/abi_version $S/ports/1/counters/{symbol_error,port_xmit_wait}";
    assert_eq!(inside(&Fabric::new(), "", script), "softib\nsoftib0\n4\n0\n0\n");
}

#[test]
fn hwloc_and_lspci_see_the_pci_function() {
    let fabric = Fabric::new();
    // With libpciaccess, and with hwloc's own reader.
    for without in ["-linux:pci", "-pci"] {
        let script = format!("HWLOC_COMPONENTS={without} hwloc-info --ancestor pci os=softib0");
        let parent = inside(&fabric, "", &script);
        assert!(parent.contains("attr PCI bus id = 5f1b:00:00.0"), "{parent}");
    }
    assert_eq!(inside(&fabric, "", "lspci -n -s 5f1b::"), "5f1b:00:00.0 0207: 51b0:0001\n");
}

#[test]
fn counters_are_fresh_from_inside_their_directory() {
    let (fabric, port) = (Fabric::new(), Port::free());
    fabric.ok("up");
    let script = "cd $S/ports/1/counters; mkfifo ~/go; echo ready; read <~/go; cat port_xmit_data";
    let mut command = fabric.softib("run -- bash -ec");
    let mut reader = fabric.spawn(command.arg(script).env("S", "/sys/class/infiniband/softib0"));
    reader.wait_for_output("ready");
    let pingpong = format!("run -- ibv_rc_pingpong -e -n 10 -s 1000 -p {port}");
    fabric.pair(&port, &pingpong, &format!("{pingpong} 127.0.0.1"));
    fabric.script("echo >go");
    assert_eq!(reader.success().stdout, "ready\n5000\n");
}

#[test]
fn a_machine_without_pci_gains_the_bus() {
    let script = "unshare -rm sh -ec 'mount -t tmpfs none /sys/bus
                  softib run -- ls /sys/bus/pci/devices; softib down >/dev/null'";
    assert_eq!(Fabric::new().script(script), "5f1b:00:00.0\n");
}

const PARENTS: &str = "/dev /sys/class /sys/devices /sys/bus/pci/devices /sys/class/pci_bus \
                       /sys/bus/pci/drivers /sys/class/misc /sys/devices/virtual/misc";

#[test]
fn listings_need_no_daemon_and_are_the_same_with_one() {
    let fabric = Fabric::new();
    let script = format!(
        r#"eval "$(softib env --device x,y)"
           list() {{ for parent in {PARENTS}; do ls $parent 2>&1 || :; done; }}
           list >without; ls -A "$SOFTIB_FABRIC" 2>/dev/null | wc -l
           softib up >/dev/null; list >with; cmp with without; grep pci5f1b: with"#
    );
    assert_eq!(fabric.script(&script), "0\npci5f1b:00\npci5f1b:01\n");
}

#[test]
fn a_program_that_only_walks_keeps_nothing_of_the_fabric() {
    let script = r#"python3 -c '
import os, resource
before = os.listdir("/proc/self/fd")
for top in "/dev", "/sys/class", "/sys/bus/pci":
    for parent, directories, files in os.walk(top):
        if parent == "/dev/shm":
            directories.clear()
        if "infiniband" in parent or "softib" in parent:
            print(*(os.lstat(f"{parent}/{name}") and name for name in files if name == "uverbs0"), end="")
assert os.listdir("/proc/self/fd") == before
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
bytearray(10 << 20)'"#;
    assert_eq!(inside(&Fabric::new(), "", script), "uverbs0");
}

#[test]
fn a_listing_does_without_a_fabric_that_is_stopped_or_impossible() {
    let fabric = Fabric::new();
    fabric.ok("up");
    let status: serde_json::Value = serde_json::from_str(&fabric.ok("status --json")).unwrap();
    let script = format!(
        "SOFTIB_FABRIC=/nonexistent/fabric ls -l /sys/class >/dev/null
         trap 'kill -CONT {0}' EXIT; kill -STOP {0}; ls -l /sys/class >/dev/null",
        status["daemon_pid"]
    );
    inside(&fabric, "", &script);
}

#[test]
fn not_even_root_changes_the_view_or_what_its_nodes_lead_to() {
    // Here /dev/null is a plain file, in a /dev of the test's own.
    let script = r#"unshare -rm bash -ec '
        mount -t tmpfs none /dev; : >/dev/null; chmod 644 /dev/null
        state() { find /dev/infiniband $S/ -printf "%p %m %s %T@\n"; stat -c %a /dev/null; }
        before=$(state)
        chmod -R go-rx /dev/infiniband; chown -R 0:0 /dev; chmod 600 /dev/infiniband/uverbs0
        touch -h /dev/infiniband; mkdir -p /dev/infiniband
        (cd /dev/infiniband; chmod 600 uverbs0; rm umad0)
        for change in "echo x >$S/node_desc" "echo >$S/new" "cd $S; rm fw_ver" "cd $S; mv ports x" \
            "cd $S; echo | tee hw_rev" "rm -r $S/ports" "cd /dev/infiniband; ln -sf x uverbs0"; do
            if bash -c "$change" >~/output 2>&1; then echo "$change"; fi
        done
        test "$(state)" = "$before"
        rm -rf /dev/*; ls /dev/infiniband'"#;
    let fabric = Fabric::new();
    fabric.ok("up");
    assert_eq!(inside(&fabric, "", script), "issm0\nrdma_cm\numad0\nuverbs0\n");
}

#[test]
fn two_dots_lead_back_to_the_real_directory() {
    let script = r#"test -c /dev/infiniband/../null; test -d /dev/infiniband/../../sys/class/infiniband
                    test "$(ls /sys/class/infiniband/..)" = "$(ls /sys/class)"
                    cd /sys/class/infiniband; ls -d ../mem ../infiniband_mad"#;
    assert_eq!(inside(&Fabric::new(), "", script), "../infiniband_mad\n../mem\n");
}

#[test]
fn an_interface_without_a_device_lists_the_adapter_as_one() {
    let script = r#"unshare -rmn bash -ec 'mount -t sysfs none /sys; ip link set lo up
        softib up >/dev/null; trap "softib down >/dev/null" EXIT; eval "$(softib env)"
        ls -l /sys/class/net/lo/ | grep -c " device -> "
        find /sys/devices/virtual/net -name device -type l
        realpath /sys/class/net/lo/device; cd /sys/class/net/lo; ls device/infiniband'"#;
    let expected = "1\n/sys/devices/virtual/net/lo/device\n\
                    /sys/devices/pci5f1b:00/5f1b:00:00.0\nsoftib0\n";
    assert_eq!(Fabric::new().script(script), expected);
}
