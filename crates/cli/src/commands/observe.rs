//! What `status`, `stat`, `top` and `trace` share: reaching a fabric, and JSON that is safe to show.

use std::collections::HashMap;
use std::fmt::Write as _;

use anyhow::{Context, Result};
use serde::Serialize;
use softib_control::{Connection, FabricStatus, Location};

use crate::output::is_plain;

/// Connects to a fabric that must be running.
pub fn connect(location: &Location) -> Result<Connection> {
    crate::daemon::open(location)?.with_context(|| {
        format!(
            "fabric {location} is not running; `softib up` keeps it, and its figures, between programs"
        )
    })
}

/// The names of a fabric's programs, by pid.
pub fn programs(status: &FabricStatus) -> HashMap<i32, &str> {
    status.processes.iter().map(|process| (process.pid, process.program.as_str())).collect()
}

/// JSON with exact values, which is also safe on a terminal: serde escapes only the C0 controls.
pub fn json_text(value: &impl Serialize) -> Result<String> {
    let mut text = String::new();
    for character in serde_json::to_string_pretty(value)?.chars() {
        if character == '\n' || is_plain(character) {
            text.push(character);
        } else {
            for unit in character.encode_utf16(&mut [0; 2]) {
                write!(text, "\\u{unit:04x}")?;
            }
        }
    }
    Ok(text + "\n")
}

#[cfg(test)]
pub mod tests {
    use softib_control::QpStatus;
    use softib_transport::{QpState, QpType};

    use super::*;
    use crate::output::escape;

    pub fn idle_qp(qpn: u32) -> QpStatus {
        QpStatus {
            xrc: None,
            qpn,
            pid: 7,
            node: "node0".into(),
            device: "softib0".into(),
            qp_type: QpType::Rc,
            state: QpState::Rts,
            peer_qpn: None,
            queued_sends: 0,
            send_depth: 0,
            posted_receives: 0,
            receive_depth: 0,
            srq: None,
            send_cq_entries: 0,
            send_cq_depth: 0,
            receive_cq_entries: 0,
            receive_cq_depth: 0,
            rnr_waits: 0,
            rnr_wait_ns: 0,
            requests_completed: 0,
            request_bytes: 0,
            requests_served: 0,
            served_bytes: 0,
            error: None,
        }
    }

    #[test]
    fn only_what_could_mislead_is_escaped() {
        let name = "é名\"\\\n\x1b\x7f\u{9b}\u{202e}\u{2066}\u{2028}\u{e0001}";
        let shown = r#"é名"\\n\u{1b}\u{7f}\u{9b}\u{202e}\u{2066}\u{2028}\u{e0001}"#;
        assert_eq!(escape(name), shown);
        let json = json_text(&name).unwrap();
        assert!(json.trim_end().chars().all(is_plain), "{json:?}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), name);
    }
}
