//! `softib manual` and `softib completions`.

use crate::assert_fails;
use crate::support::Fabric;

#[test]
fn every_page_that_is_referred_to_exists_and_renders() {
    let fabric = Fabric::new();
    let output = fabric.shell("softib manual | man --warnings -l -").success();
    assert_eq!(output.stderr, "");
    assert!(output.stdout.contains("EXIT STATUS"), "{output:?}");

    let files = fabric.script("softib manual --dir man/man1; ls man/man1");
    let pages = output.stdout.lines().filter_map(|line| line.trim().strip_suffix("(1)"));
    let mut expected: Vec<_> = pages.filter(|name| name.starts_with("softib-")).collect();
    let mut written: Vec<_> = files.lines().filter_map(|name| name.strip_suffix(".1")).collect();
    expected.push("softib");
    expected.sort();
    written.sort();
    assert_eq!(written, expected);

    let run =
        fabric.script("softib manual run | cmp - man/man1/softib-run.1; man -M man softib-run");
    assert!(run.contains("--fabric") && run.contains("SOFTIB_FABRIC"), "{run}");
    assert_fails(fabric.shell("softib manual probe"), 2, "\"probe\" is not a subcommand");
}

#[test]
fn the_shells_complete_public_subcommands_and_options() {
    let fabric = Fabric::new();
    let bash = |words: &str| {
        fabric.script(&format!(
            r#"source <(softib completions bash); COMP_WORDS=(softib {words})
            COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _softib softib "${{COMP_WORDS[@]: -1}}" x
            echo "${{COMPREPLY[@]}}""#
        ))
    };
    assert_eq!(bash("d"), "down doctor\n");
    assert_eq!(bash("run --fab"), "--fabric\n");

    let fish = "fish -N -c 'softib completions fish | source; complete -C \"softib bench --nat\"'";
    assert!(fabric.script(fish).starts_with("--native\t"));
    fabric.script("softib completions zsh >_softib; zsh -n _softib; grep -q -e --fabric _softib");
}
