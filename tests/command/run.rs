//! `softib run`: the program's process and environment.

use std::os::unix::process::ExitStatusExt;

use crate::assert_fails;
use crate::support::{Fabric, Signal};

/// With the second, softib stays as the parent, which must make no difference.
const MODES: [&str; 2] = ["", "--require-traffic"];

#[test]
fn the_program_takes_softibs_place_in_silence() {
    let fabric = Fabric::new();
    let process = fabric.spawn(fabric.softib("run -- sh -c").arg("echo $$"));
    let pid = process.pid();
    let output = process.success();
    assert_eq!(output.stdout, format!("{pid}\n"));
    assert_eq!(output.stderr, "");
}

#[test]
fn arguments_and_input_arrive_untouched() {
    let fabric = Fabric::new();
    let printed = fabric.script(r"softib run printf '[%s]' --node '' -- 'a b' $'\xff' --help");
    assert_eq!(printed, "[--node][][--][a b][\u{fffd}][--help]");
    assert_eq!(fabric.script("echo typed | softib run -- cat"), "typed\n");
}

#[test]
fn the_exit_status_or_fatal_signal_is_the_programs() {
    let fabric = Fabric::new();
    for mode in MODES {
        let end = |script: &str| {
            let mut command = fabric.softib(&format!("run {mode} -- sh -c"));
            let output = fabric.spawn(command.arg(format!("ulimit -c 0; {script}"))).finish();
            assert_eq!(output.stderr, "");
            output.status
        };
        assert_eq!(end("exit 42").code(), Some(42));
        for signal in [Signal::TERM, Signal::KILL, Signal::SEGV, Signal::PIPE].map(Signal::as_raw) {
            assert_eq!(end(&format!("kill -{signal} $$")).signal(), Some(signal), "{mode}");
        }
    }
}

#[test]
fn a_program_that_cannot_run_gives_a_shells_status() {
    let fabric = Fabric::new();
    for mode in MODES {
        let missing = fabric.start(&format!("run {mode} -- no-such-program"));
        assert_fails(missing, 127, "softib: cannot run no-such-program: No such file");
        let data = fabric.shell(&format!("touch data; softib run {mode} -- ./data"));
        assert_fails(data, 126, "softib: cannot run ./data: Permission denied");
    }
}

#[test]
fn ignored_and_blocked_signals_are_inherited_as_they_were() {
    let fabric = Fabric::new();
    for setting in ["", "--ignore-signal=PIPE,CHLD,INT --block-signal=USR1,WINCH"] {
        let seen_under = |launcher: &str| {
            let script = format!("env {setting} {launcher} grep '^Sig[IB]' /proc/self/status");
            fabric.shell(&script).finish().stdout
        };
        let expected = seen_under("");
        assert_eq!(expected.lines().count(), 2);
        for mode in MODES {
            assert_eq!(seen_under(&format!("softib run {mode} --")), expected, "{mode}");
        }
    }
}

#[test]
fn the_program_gets_the_callers_descriptors_and_no_others() {
    let fabric = Fabric::new();
    let list = |launcher: &str| {
        fabric.shell(&format!("{launcher} ls /proc/self/fd 7</dev/null")).finish().stdout
    };
    assert!(list("").contains("7\n"));
    for mode in MODES {
        assert_eq!(list(&format!("softib run {mode} --")), list(""));
    }
}

#[test]
fn existing_loader_settings_are_kept_and_nesting_adds_nothing() {
    let fabric = Fabric::new();
    let settings = |launcher: &str| {
        fabric.script(&format!(
            "export LD_PRELOAD='libm.so.6 libdl.so.2' LD_LIBRARY_PATH=/opt/a: ASAN_OPTIONS=help=0
             {launcher} printenv LD_PRELOAD LD_LIBRARY_PATH ASAN_OPTIONS"
        ))
    };
    let once = settings("softib run --");
    let [preload, path, asan] = once.lines().collect::<Vec<_>>()[..] else { panic!("{once}") };
    let (cache, rest) = path.split_once(':').unwrap();
    assert_eq!(rest, "/opt/a:");
    assert!(preload.starts_with(&format!("{cache}/libibverbs.so.1:")), "{preload}");
    assert!(preload.ends_with(":libm.so.6:libdl.so.2"), "{preload}");
    assert_eq!(asan, "verify_asan_link_order=0:help=0");

    assert_eq!(settings("softib run -- softib run --"), once);
    assert_eq!(
        settings("XDG_CACHE_HOME=~/other softib run -- env XDG_CACHE_HOME= softib run --"),
        once
    );
}

#[test]
fn an_empty_library_path_does_not_become_the_working_directory() {
    let path = Fabric::new().script("LD_LIBRARY_PATH= softib run printenv LD_LIBRARY_PATH");
    assert!(path.starts_with('/') && !path.contains(':'), "{path}");
}

#[test]
fn a_cache_path_that_the_loader_would_split_is_passed_over() {
    let fabric = Fabric::new();
    for cache in ["a b", "a:b"] {
        let script = format!("XDG_CACHE_HOME=\"$HOME/{cache}\" softib run ibv_devices");
        let output = fabric.shell(&script).success();
        assert!(output.stdout.contains("softib0") && output.stderr.is_empty(), "{output:?}");
    }
}

#[test]
fn an_option_beats_its_variable_and_an_empty_variable_is_unset() {
    let fabric = Fabric::new();
    let settings = |prefix: &str| {
        fabric.script(&format!(
            "{prefix} sh -c 'echo $SOFTIB_NODE/$SOFTIB_DEVICE/$SOFTIB_LINK/$SOFTIB_QUIET'"
        ))
    };
    let empty = "SOFTIB_NODE= SOFTIB_DEVICE= SOFTIB_LINK= SOFTIB_QUIET= SOFTIB_REQUIRE_TRAFFIC=";
    let set = "SOFTIB_NODE=a SOFTIB_DEVICE=x,y SOFTIB_LINK=IB SOFTIB_QUIET=yes";
    assert_eq!(settings(&format!("{set} softib run")), "a/x,y/ib/1\n");
    assert_eq!(settings(&format!("{set} softib run --node b --device z")), "b/z/ib/1\n");
    assert_eq!(settings(&format!("{empty} softib run")), "///\n");
}

#[test]
fn a_relative_fabric_survives_a_change_of_directory() {
    let fabric = Fabric::new();
    let printed = fabric
        .script("softib run --fabric ./fabric sh -c 'cd /; echo $SOFTIB_FABRIC; ibv_devices'");
    assert!(printed.starts_with(&format!("{}\n", fabric.dir().display())), "{printed}");
    assert!(printed.contains("softib0"), "{printed}");
}

#[test]
fn quiet_turns_off_the_explanation_of_an_error() {
    let fabric = Fabric::new();
    let program = fabric.compile("tests/command/failed_send.c");
    let complaint =
        |launcher: &str| fabric.shell(&format!("{launcher} {program}")).success().stderr;
    let explained = complaint("softib run");
    assert!(
        explained.starts_with("softib: QP 0x") && explained.lines().count() == 1,
        "{explained}"
    );
    assert_eq!(complaint("softib run --quiet"), "");
    assert_eq!(complaint("SOFTIB_QUIET=1 softib run"), "");
}
