//! The screen, on a terminal in memory.

use std::time::{Duration, Instant};

use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;
use softib_control::{
    AdapterStatus, ErrorStatus, FabricStatus, FaultStatus, ProcessStatus, QpStatus, SocketStatus,
};

use super::rates::{Meter, abbreviate};
use super::screen::Screen;
use super::sheets::Snapshot;
use crate::commands::observe::tests::idle_qp;

const CAUSE: &str = "retries exhausted: peer QP 0x9c (pid 812, server) was still in INIT when \
                     the last of seven retries reached it";

/// 5,000 QPs, of which 0x1000 has failed and 0x800 is busy, two seconds after their start.
fn crowded(program: &str) -> Screen {
    let adapter = |node: &str, state: &str| AdapterStatus {
        node: node.into(),
        device: "softib0".into(),
        guid: node.into(),
        lid: 1,
        gids: Vec::new(),
        addr: None,
        networked: false,
        mtu: 4096,
        mads: Default::default(),
        state: state.into(),
        counters: Default::default(),
    };
    let qp = |qpn| QpStatus {
        queued_sends: 3,
        send_depth: 128,
        receive_depth: 512,
        receive_cq_entries: 9,
        receive_cq_depth: 10,
        requests_completed: if qpn == 0x800 { 3000 } else { 0 },
        served_bytes: if qpn == 0x800 { 5_000_000_000 } else { 0 },
        error: (qpn == 0x1000).then(|| CAUSE.into()),
        ..idle_qp(qpn)
    };
    let program = program.to_owned();
    let cause = CAUSE.into();
    let status = FabricStatus {
        adapters: vec![adapter("a", "active"), adapter("b", "down")],
        injected: vec![FaultStatus { spec: "port-down,node=b".into(), pid: None, fired: 1 }],
        processes: vec![ProcessStatus {
            pid: 7,
            program: program.clone(),
            node: "a".into(),
            memory_access: String::new(),
            pds: 1,
            mrs: 1,
            cqs: 1,
            srqs: 0,
            qps: 5000,
        }],
        qps: (1..=5000).map(qp).collect(),
        sdp_sockets: vec![SocketStatus {
            pid: 7,
            local: ([127, 0, 0, 1], 5201).into(),
            peer: Some(([127, 0, 0, 1], 40000).into()),
            transport: "sdp".into(),
            reason: None,
            sent_bytes: 84_000_000,
            received_bytes: 0,
        }],
        errors: vec![ErrorStatus { age_ms: 3000, pid: 7, program, qpn: Some(0x1000), cause }],
        ..FabricStatus::default()
    };
    let mut meter = Meter::default();
    let mut screen = Screen::new("default");
    let start = Instant::now();
    meter.measure(&FabricStatus::default(), start);
    screen.show(Snapshot::new(&status, &meter.measure(&status, start + Duration::from_secs(2))));
    screen
}

/// A string for each line, with single spaces between its words.
fn look(screen: &mut Screen, width: u16, height: u16) -> Vec<String> {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen.draw(frame)).unwrap();
    let line = |y| {
        let cells = (0..width).map(|x| terminal.backend().buffer()[(x, y)].symbol());
        cells.collect::<String>().split_whitespace().collect::<Vec<_>>().join(" ")
    };
    (0..height).map(line).collect()
}

#[track_caller]
fn assert_shows(screen: &mut Screen, expected: &str) {
    let text = look(screen, 80, 24).join("\n");
    assert!(text.contains(expected), "no {expected:?} in\n{text}");
}

fn press(screen: &mut Screen, key: KeyCode) {
    assert!(screen.press(key.into()).is_continue());
}

#[test]
fn at_80_by_24_what_has_failed_and_what_is_busy_come_first() {
    let screen = &mut crowded("client");
    assert_shows(screen, "Ports b/softib0 DOWN │ a/softib0 out 0 in 0 B/s\n");
    assert_shows(screen, "Faults port-down,node=b (fired 1)\n");
    assert_shows(screen, "\n7 client a 5000 1 1 1 1.50k 2.54G\n");
    assert_shows(
        screen,
        "CQ\n0x1000 7 client RC RTS - 0 0 3/128 0/512 9/10\n\
         0x800 7 client RC RTS - 1.50k 2.50G 3/128 0/512 9/10\n0x1 ",
    );
    assert_shows(screen, "127.0.0.1:5201 127.0.0.1:40000 sdp 42.0M 0\n");
    let text = look(screen, 80, 24).join(" ");
    assert!(text.contains(&format!("3s ago, client (7) QP 0x1000: {CAUSE} q quit")), "{text}");
}

#[test]
fn keys_scroll_zoom_and_change_the_pane() {
    let screen = &mut crowded("client");
    press(screen, KeyCode::Enter);
    assert_shows(screen, "═ QPs: 1-18 of 5000 ═");
    press(screen, KeyCode::PageDown);
    assert_shows(screen, "QPs: 19-36 of");
    press(screen, KeyCode::End);
    assert_shows(screen, "\n0x1388 7 ");
    press(screen, KeyCode::Up);
    assert_shows(screen, "QPs: 4982-4999 of");
    press(screen, KeyCode::Tab);
    assert_shows(screen, "═ SDP sockets: 1 ═");
    assert!(screen.press(KeyCode::Char('q').into()).is_break());
}

#[test]
fn any_size_can_be_drawn() {
    let screen = &mut crowded("名前名前名前\x1b\x1b\x1b");
    for (width, height) in
        [0, 1, 2, 3, 20, 79, 300].map(|w| (0..20).map(move |h| (w, h))).into_iter().flatten()
    {
        for key in [KeyCode::End, KeyCode::Tab, KeyCode::Enter] {
            press(screen, key);
            look(screen, width, height);
        }
        look(&mut Screen::new("default"), width, height);
    }
}

#[test]
fn a_name_stays_text() {
    let screen = &mut crowded("\x1b[2J\n\u{202e}");
    assert_shows(screen, r"3s ago, \u{1b}[2J\n\u{202e} (7)");
    assert!(!look(screen, 80, 24).concat().contains(['\x1b', '\n', '\u{202e}']));
}

#[test]
fn rates_keep_to_five_characters() {
    let shown = [0.0, 0.2, 999.4, 999.5, 9_996.0, 99_960.0, 999_600.0, 1e30].map(abbreviate);
    assert_eq!(shown, ["0", "1", "999", "1.00k", "10.0k", "100k", "1.00M", "huge"]);
}
