//! What `softib doctor PROGRAM` says of programs that cannot load, or that have verbs of their own.

#[path = "../support/mod.rs"]
mod support;

use serde_json::Value;
use support::Fabric;

/// Builds `future/libibverbs.so.1`, which has a version and a function that softib lacks.
const PRELUDE: &str = r#"
    mkdir future
    echo 'void ibv_new(void) {} void ibv_newer(void) {}' >future.c
    echo 'IBVERBS_1.1 { ibv_new; }; IBVERBS_9.0 { ibv_newer; };' >future.map
    cc -shared future.c -Wl,-soname,libibverbs.so.1,--version-script,future.map -o future/libibverbs.so
    calling() { echo "void $2(void); int $1(int count) { if (count > 1) $2(); return 0; }" >$1.c; }
    static='-Wl,-Bstatic -libverbs -Wl,-Bdynamic -lnl-route-3 -lnl-3'
"#;

/// Has `script` build `./program`. Gives the doctor's verdict, and whether the program runs.
#[track_caller]
fn examine(script: &str, detail: &str) -> (String, bool) {
    let fabric = Fabric::new();
    fabric.spawn(fabric.command("sh").arg("-ec").arg(format!("{PRELUDE}{script}"))).success();
    let output = fabric.start("doctor --json ./program").finish();
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    let check = report["checks"].as_array().unwrap().last().unwrap();
    assert!(check["detail"].as_str().unwrap().contains(detail), "{check}");
    assert!(!fabric.home().join("ran").exists());
    let runs = fabric.start("run -- ./program").finish().status.success();
    (check["result"].as_str().unwrap().to_owned(), runs)
}

#[test]
fn what_stops_the_loader_is_a_failure() {
    for (script, detail) in [
        ("calling main ibv_newer; cc main.c -Lfuture -libverbs -o program", "version `IBVERBS_9.0'"),
        (
            "calling inner ibv_new; cc -shared inner.c -Lfuture -libverbs -Wl,-z,now -o libinner.so
             calling main inner; cc main.c ./libinner.so -Wl,--allow-shlib-undefined -o program",
            "ibv_new, version IBVERBS_1.1 (required by ./libinner.so)",
        ),
        (
            "cc -shared future.c -o libgone.so; calling main ibv_new; cc main.c -L. -lgone -o binary
             echo '#!./binary' >program; chmod +x program",
            "libgone.so: not found",
        ),
        ("calling main sync; cc main.c -Wl,-I/absent/ld.so -o program", "/absent/ld.so: not found"),
    ] {
        assert_eq!(examine(script, detail), ("failure".into(), false), "{script}");
    }
}

#[test]
fn a_function_that_is_missing_only_when_called_is_a_warning() {
    let script = "calling main ibv_new; cc main.c -Lfuture -libverbs -Wl,-z,lazy -o program";
    assert_eq!(examine(script, "ibv_new"), ("warning".into(), true));
}

#[test]
fn statically_linked_verbs_are_found_without_symbols() {
    let script = "calling main ibv_get_device_list; cc -s main.c $static -o program";
    assert_eq!(examine(script, "has libibverbs linked in statically"), ("failure".into(), true));
}

#[test]
fn a_program_that_loads_passes_and_is_not_run() {
    let script = r#"echo 'int creat(char *, int); int main(void) { return creat("ran", 0600) < 0; }' >main.c
        cc main.c -Wl,--no-as-needed,-z,now -lmana -libverbs -o program"#;
    assert_eq!(examine(script, "loads with softib's libraries"), ("ok".into(), true));
    assert_eq!(examine("cp softib program", "loads").0, "ok");
}
