//! The trace as a line for each event.

use softib_control::TraceEvent;

use crate::output::escape;

/// The events as text, a line for each.
pub fn listing(events: &[TraceEvent]) -> String {
    let Some(first) = events.first() else { return "No events.\n".into() };
    let line = |event: &TraceEvent| {
        let time = event.time_ns - first.time_ns;
        let seconds = time / 1_000_000_000;
        let nanoseconds = time % 1_000_000_000;
        let (pid, program) = match (event.pid, event.program.as_str()) {
            (0, _) => ("-".into(), "(fabric)".into()),
            (pid, "") => (pid.to_string(), "?".into()),
            (pid, program) => (pid.to_string(), escape(program)),
        };
        let category = &event.category;
        let what = describe(event);
        format!("{seconds:3}.{nanoseconds:09} {pid:>7} {program:15} {category:7} {what}\n")
    };
    let heading = format!("{:>13} {:>7} {:15} {:7} EVENT\n", "SECONDS", "PID", "PROGRAM", "LAYER");
    [heading].into_iter().chain(events.iter().map(line)).collect()
}

fn describe(event: &TraceEvent) -> String {
    let parts = [
        event.qpn.map(|qpn| format!("QP {qpn:#x}")),
        event.wr_id.map(|wr_id| format!("wr_id {wr_id:#x}")),
        event.bytes.map(|bytes| format!("{bytes} B")),
        (!event.detail.is_empty()).then(|| event.detail.clone()),
        event
            .duration_ns
            .filter(|time| *time > 0)
            .map(|time| format!("{:.1} us", time as f64 / 1e3)),
    ];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    escape(format!("{}  {}", event.name, parts.join(", ")).trim_end())
}
