//! The network as a Graphviz graph.

use std::fmt::Write;

use softib_wire::smp::port_state;

use crate::Network;

/// Graphviz reads backslashes and HTML entities in a label.
fn label(text: &str) -> String {
    let escaped = text.chars().map(|character| match character {
        '"' | '\\' => format!("\\{character}"),
        '&' => "&amp;".into(),
        _ if character.is_control() => character.escape_default().to_string().replace('\\', "\\\\"),
        _ => character.into(),
    });
    escaped.collect()
}

impl Network {
    /// Links that are not ACTIVE are dashed, and red if they are down.
    pub fn to_dot(&self) -> String {
        let mut dot = String::from("graph subnet {\n  node [fontsize=10];\n  edge [fontsize=8];\n");
        for (number, node) in (0..).zip(&self.nodes) {
            let lids = self.ends_of(number).map(|end| self[end].info.lid).filter(|lid| *lid != 0);
            let lids: String = lids.map(|lid| format!("\\nLID {lid}")).collect();
            let shape = if node.is_switch() { "box" } else { "ellipse" };
            let _ = writeln!(
                dot,
                "  \"{:#018x}\" [shape={shape}, label=\"{}{lids}\"];",
                node.guid,
                label(&node.description)
            );
        }
        for mut ends in self.cables() {
            // The first end is drawn higher. Generators make the upper switches last.
            ends.sort_by_key(|end| (!self.node(*end).is_switch(), std::cmp::Reverse(end.node)));
            let style = match self[ends[0]].info.state.min(self[ends[1]].info.state) {
                port_state::ACTIVE => "",
                port_state::DOWN => ", style=dashed, color=red",
                _ => ", style=dashed",
            };
            let [upper, lower] = ends.map(|end| self.node(end).guid);
            let [from, to] = ends.map(|end| end.port);
            let _ = writeln!(
                dot,
                "  \"{upper:#018x}\" -- \"{lower:#018x}\" [taillabel={from}, headlabel={to}, tooltip=\"{}\"{style}];",
                self[ends[0]].rate
            );
        }
        dot + "}\n"
    }
}
