//! `libsdp.conf`, as OFED documents it and as people save it.

use softib_sdp::{Config, LogDestination, Mode, Role};

const CLEAN: &str = "\
log min-level 7 destination file Sdp.log
use tcp client ssh* *:*
use sdp server * *:5001-5010
use sdp client * 192.168.1.0/24:80
use both client * fd00::/8:*
";

fn parse(text: impl AsRef<[u8]>) -> Config {
    let (config, bad) = Config::parse(text.as_ref());
    assert_eq!(bad, []);
    config
}

#[test]
fn the_first_rule_for_the_role_wins() {
    let config = parse(CLEAN);
    assert_eq!(
        (config.log_level, &config.log_destination),
        (7, &LogDestination::File("Sdp.log".into()))
    );
    for (role, program, address, mode) in [
        (Role::Client, "sshfs", "192.168.1.9:80", Some(Mode::Tcp)),
        (Role::Client, "curl", "192.168.1.9:80", Some(Mode::Sdp)),
        (Role::Client, "curl", "[::ffff:192.168.1.9]:80", Some(Mode::Sdp)),
        (Role::Client, "curl", "192.168.2.9:80", None),
        (Role::Client, "curl", "[fd12::1]:1", Some(Mode::Both)),
        (Role::Client, "iperf", "10.0.0.1:5001", None),
        (Role::Server, "sshd", "0.0.0.0:5010", Some(Mode::Sdp)),
        (Role::Server, "sshd", "0.0.0.0:5011", None),
    ] {
        assert_eq!(
            config.mode(role, program, address.parse().unwrap()),
            mode,
            "{program} {address}"
        );
    }
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let messy = "\u{feff}# r\u{e8}gles\r\n\r\nLOG\tDestination FILE Sdp.log  MIN-LEVEL 7\r\n\
                 \tUse TCP Connect ssh* * : *# no\r\nUSE SDP LISTEN\t*\t*:5001 - 5010\r\
                 use sdp client * 192.168.1.0/24 :80 \r\nuse both client * [FD00::]/8:*";
    assert_eq!(parse(messy), parse(CLEAN));
    assert_eq!(
        parse(messy.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()),
        parse(CLEAN)
    );
    assert_eq!(parse([b"# r\xe8gles\n", CLEAN.as_bytes()].concat()), parse(CLEAN));
}

#[test]
fn a_wrong_line_is_named_with_its_cause_and_has_no_effect() {
    for (line, cause) in [
        ("match destination *:*", "\"match\" is not a statement"),
        ("use sdp", "a rule is"),
        ("use rdma client * *:*", "\"rdma\" is not a mode"),
        ("use sdp peer * *:*", "\"peer\" is not a role"),
        ("use sdp client *:*", "ends with a program"),
        ("use sdp client * *:80 80", "ends with a program"),
        ("use sdp client [a *:*", "is not a pattern"),
        ("use sdp client * 10.0.0/8:*", "\"10.0.0/8\" is not an address"),
        ("use sdp client * 10.0.0.0/33:*", "is not an address"),
        ("use sdp client * *:65536", "\"65536\" is not a port"),
        ("use sdp client * *:9-1", "is not a port"),
        ("log destination syslog min-level 0", "\"0\" is not a level"),
        ("log destination file", "has no name"),
    ] {
        let (config, bad) = Config::parse(format!("{CLEAN}{line}\n").as_bytes());
        assert!(bad.len() == 1 && bad[0].line == 6 && bad[0].cause.contains(cause), "{bad:?}");
        assert_eq!(config, parse(CLEAN));
    }
}

/// It would take minutes if each line cost as much as those before it.
#[test]
fn a_long_file_is_read_in_linear_time() {
    assert_eq!(parse(CLEAN.repeat(20_000)).log_level, 7);
}
