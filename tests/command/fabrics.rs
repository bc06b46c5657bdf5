//! `--fabric`, `--link`, `--node` and `--device`.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use crate::support::Fabric;
use crate::{assert_fails, field};

#[test]
fn fabrics_share_nothing() {
    let fabrics = [(Fabric::new(), "ib"), (Fabric::new(), "roce")];
    let programs =
        fabrics.each_ref().map(|(fabric, link)| fabric.attach(&format!("--link {link}")));
    for ((fabric, link), program) in fabrics.iter().zip(&programs) {
        let status = fabric.status();
        assert_eq!(status["link"], *link);
        assert_eq!(status["processes"].as_array().unwrap().len(), 1);
        assert_eq!(status["processes"][0]["pid"], program.pid());
    }
    fabrics[0].0.ok("down");
    assert_eq!(fabrics[1].0.status()["running"], true);
}

#[test]
fn a_private_fabric_is_new_each_time_and_shared_by_the_process_tree() {
    let fabric = Fabric::new();
    let script = "softib run --fabric private sh -ec \
                  'echo $SOFTIB_FABRIC; softib run printenv SOFTIB_FABRIC; ibv_devices; softib down'";
    let names = [(); 2].map(|()| {
        let printed = fabric.script(script);
        let lines: Vec<_> = printed.lines().collect();
        assert!(lines[0].starts_with("private-") && lines[1] == lines[0], "{printed}");
        assert!(printed.contains("softib0") && printed.ends_with("is down.\n"), "{printed}");
        lines[0].to_owned()
    });
    assert_ne!(names[0], names[1]);
    let uid = fabric.home().metadata().unwrap().uid();
    assert!(!Path::new(&format!("/tmp/softib-{uid}.{}", names[0])).exists());
    assert_eq!(fabric.status()["running"], false);
}

#[test]
fn a_contradicting_link_is_refused_and_an_unnamed_one_inherited() {
    let fabric = Fabric::new();
    let _program = fabric.attach("--link roce");
    for line in
        ["run --link ib echo ran", "run --link any echo ran", "env --link ib", "up --link ib"]
    {
        assert_eq!(assert_fails(fabric.start(line), 1, "roce").stdout, "");
    }
    assert_eq!(fabric.status()["kept_up"], false);
    for option in ["", "--link roce"] {
        let info = fabric.ok(&format!("run {option} ibv_devinfo"));
        assert_eq!(field(&info, "link_layer"), "Ethernet");
    }
}

#[test]
fn a_fabric_that_is_no_longer_in_use_takes_another_link() {
    let fabric = Fabric::new();
    for (link, layer) in [("roce", "Ethernet"), ("ib", "InfiniBand"), ("roce", "Ethernet")] {
        let info = fabric.ok(&format!("run --link {link} ibv_devinfo"));
        assert_eq!(field(&info, "link_layer"), layer);
    }
}

#[test]
fn a_path_may_be_deeper_than_a_socket_address_and_have_spaces() {
    let deep = ["a long name"; 40].join("/");
    let printed = Fabric::new().script(&format!(
        "export SOFTIB_FABRIC='{deep}'; mkdir -p \"$SOFTIB_FABRIC\"
         softib run sh -c 'ibv_devinfo; cat /sys/class/infiniband/*/ports/1/state'
         softib down; rmdir \"$SOFTIB_FABRIC\""
    ));
    assert!(printed.contains("PORT_ACTIVE") && printed.contains("4: ACTIVE"), "{printed}");
}

#[test]
fn a_directory_that_cannot_hold_a_fabric_is_named() {
    let fabric = Fabric::new();
    fabric.script("touch file; mkdir -m 500 closed");
    for (dir, complaint) in [("file", "Not a directory"), ("closed", "Permission denied")] {
        let run = fabric.shell(&format!("softib run --fabric ./{dir} echo ran"));
        let output = assert_fails(run, 1, complaint);
        assert!(output.stdout.is_empty() && output.stderr.contains(dir), "{output:?}");
    }
}

#[test]
fn a_home_that_is_open_to_others_or_theirs_is_refused() {
    let fabric = Fabric::new();
    let home = fabric.dir().join("softib-fabric");
    let assert_refused = |complaint| {
        for line in ["run echo ran", "status", "up"] {
            assert_eq!(assert_fails(fabric.start(line), 1, complaint).stdout, "");
        }
        fs::remove_dir(&home).expect("nothing was put in it");
    };
    fabric.script("mkdir -m 777 fabric/softib-fabric");
    assert_refused("is open to other users");

    // Only under root do the programs run as another user than the test.
    fs::create_dir(&home).unwrap();
    fs::set_permissions(&home, Permissions::from_mode(0o770)).unwrap();
    let foreign = home.metadata().unwrap().uid() != fabric.home().metadata().unwrap().uid();
    assert_refused(if foreign { "belongs to user 0" } else { "is open to other users" });
}

#[test]
fn each_adapter_of_each_node_has_its_own_lasting_guid_and_lid() {
    let fabric = Fabric::new();
    fabric.ok("up");
    let addresses = |(node, device)| {
        let info = fabric.ok(&format!("run --node {node} --device x,y ibv_devinfo -d {device}"));
        ["node_guid", "port_lid"].map(|name| field(&info, name).to_owned())
    };
    let adapters = [("a", "x"), ("a", "y"), ("b", "x"), ("b", "y")];
    let found = adapters.map(addresses);
    for kind in 0..2 {
        let distinct: BTreeSet<_> = found.iter().map(|pair| &pair[kind]).collect();
        assert_eq!(distinct.len(), adapters.len(), "{found:?}");
    }
    assert_eq!(adapters.map(addresses), found);
}
