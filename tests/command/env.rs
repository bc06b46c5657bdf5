//! `softib env`.

use crate::assert_fails;
use crate::support::Fabric;

#[test]
fn after_eval_the_library_starts_the_daemon() {
    let fabric = Fabric::new();
    let printed = fabric.script(
        r#"eval "$(softib env --device mlx5_0 --link roce)"
           softib status
           PATH=/usr/bin ibv_devinfo"#,
    );
    for expected in ["is not running", "mlx5_0", "Ethernet"] {
        assert!(printed.contains(expected), "{printed}");
    }
}

#[test]
fn both_forms_give_the_environment_of_run() {
    let fabric = Fabric::new();
    let options = "--node a --device x,y --link ib --quiet";
    let show = "printenv | grep -E '^(LD|ASAN|SOFTIB)_' | sort";
    let expected = fabric.script(&format!("softib run {options} {show}"));
    assert_eq!(expected.lines().count(), 9, "{expected}");
    let eval = format!("eval \"$(softib env {options})\"");
    assert_eq!(fabric.script(&format!("{eval}; {eval}; {show}")), expected);
    assert_eq!(fabric.script(&format!("softib env --plain {options} | sort")), expected);
}

#[test]
fn exports_survive_any_character_and_plain_lines_refuse_a_line_break() {
    let fabric = Fabric::new();
    let dir = r#"dir=$HOME/$'it\'s $(echo x) `echo y` "\\ *\nz'"#;
    let printed = fabric.script(&format!(
        r#"{dir}; softib env --fabric "$dir" >exports; dash -c '. ./exports; printenv SOFTIB_FABRIC'"#
    ));
    assert_eq!(printed, format!("{}/it's $(echo x) `echo y` \"\\ *\nz\n", fabric.home().display()));

    let plain = fabric.shell(&format!(r#"{dir}; softib env --plain --fabric "$dir""#));
    let output = assert_fails(plain, 1, "SOFTIB_FABRIC cannot be written as a plain line");
    assert_eq!(output.stdout, "");
}

#[test]
fn require_traffic_is_refused() {
    let fabric = Fabric::new();
    for script in ["softib env --require-traffic", "SOFTIB_REQUIRE_TRAFFIC=1 softib env"] {
        assert_fails(fabric.shell(script), 2, "use `softib run`");
    }
}
