//! Lays the panes out, and moves through them.

use std::ops::ControlFlow;

use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span, Text};

use super::sheets::{ALARM, Snapshot};
use crate::output::escape;

const TITLES: [&str; PANES] = ["Processes", "QPs", "SDP sockets", "Errors"];
const PANES: usize = 4;
const QPS: usize = 1;
const ERRORS: usize = 3;
/// The order in which panes get one more row each.
const TURNS: [usize; 6] = [QPS, ERRORS, 0, 2, QPS, ERRORS];
const KEYS: &str = "q quit  Tab next pane  Enter zoom  ↑ ↓ PgUp PgDn Home End scroll";

/// The state of `top`'s display.
pub struct Screen {
    fabric: String,
    /// The latest, which stays when the fabric ends.
    snapshot: Option<Snapshot>,
    /// Why there is no newer one.
    absence: Option<String>,
    focus: usize,
    is_zoomed: bool,
    /// Each pane's first row, and how many rows it showed last.
    offsets: [usize; PANES],
    pages: [usize; PANES],
}

impl Screen {
    pub fn new(fabric: &str) -> Self {
        let (snapshot, absence, is_zoomed, offsets, pages) = Default::default();
        Self { fabric: escape(fabric), snapshot, absence, focus: QPS, is_zoomed, offsets, pages }
    }

    pub fn show(&mut self, snapshot: Snapshot) {
        self.snapshot = Some(snapshot);
        self.absence = None;
    }

    /// Notes that the fabric is gone, or does not answer.
    pub fn lose_fabric(&mut self, reason: Option<String>) {
        self.absence = Some(match reason {
            Some(reason) => escape(&reason),
            None if self.snapshot.is_some() => {
                "The fabric has ended; this was its last state. Waiting for a new one.".into()
            }
            None => "The fabric is not running. Waiting for its first program.".into(),
        });
    }

    /// Acts on a key, and says whether to quit.
    pub fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        let offset = &mut self.offsets[self.focus];
        let page = self.pages[self.focus].max(1);
        match key.code {
            KeyCode::Char('q' | 'Q') => return ControlFlow::Break(()),
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return ControlFlow::Break(());
            }
            KeyCode::Tab | KeyCode::Right => self.focus = (self.focus + 1) % PANES,
            KeyCode::BackTab | KeyCode::Left => self.focus = (self.focus + PANES - 1) % PANES,
            KeyCode::Enter | KeyCode::Char('z') => self.is_zoomed = !self.is_zoomed,
            KeyCode::Esc => self.is_zoomed = false,
            KeyCode::Up | KeyCode::Char('k') => *offset = offset.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => *offset = offset.saturating_add(1),
            KeyCode::PageUp => *offset = offset.saturating_sub(page),
            KeyCode::PageDown | KeyCode::Char(' ') => *offset = offset.saturating_add(page),
            KeyCode::Home | KeyCode::Char('g') => *offset = 0,
            KeyCode::End | KeyCode::Char('G') => *offset = usize::MAX,
            _ => {}
        }
        ControlFlow::Continue(())
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let width = usize::from(frame.area().width);
        let height = usize::from(frame.area().height);
        let mut lines = self.heading(width);
        let above_keys = height.saturating_sub(1).max(1);
        lines.extend(self.panes(width, above_keys.saturating_sub(lines.len())));
        lines.resize(above_keys, Line::default());
        lines.push(Line::raw(KEYS).dim());
        frame.render_widget(Text::from(lines), frame.area());
    }

    fn heading(&self, width: usize) -> Vec<Line<'static>> {
        let mut title =
            Line::from(vec!["softib top".bold(), format!("  fabric {}", self.fabric).into()]);
        title.extend(self.snapshot.iter().map(|snapshot| format!(", {}", snapshot.summary).into()));
        let mut lines = vec![title];
        for line in self.absence.iter().flat_map(|absence| textwrap::wrap(absence, width)) {
            lines.push(Line::styled(line.into_owned(), ALARM));
        }
        if let Some(snapshot) = &self.snapshot {
            lines.extend(list("Ports  ", &snapshot.ports, width));
            lines.extend(list("Faults ", &snapshot.faults, width));
        }
        lines
    }

    fn panes(&mut self, width: usize, height: usize) -> Vec<Line<'static>> {
        let Some(snapshot) = &self.snapshot else { return Vec::new() };
        let errors = snapshot.error_lines(width);
        let lengths = std::array::from_fn(|pane| {
            snapshot.tables.get(pane).map_or(errors.len(), |table| table.rows.len())
        });
        let mut lines = Vec::new();
        for (pane, page) in self.share(lengths, height).into_iter().enumerate() {
            let Some(page) = page else { continue };
            let first = self.offsets[pane].min(lengths[pane] - page);
            self.offsets[pane] = first;
            self.pages[pane] = page;
            let shown = first..first + page;
            let length = lengths[pane];
            let range = format!("{}-{} of {length}", first + 1, shown.end);
            let extent = match pane {
                _ if length == 0 => "none".into(),
                ERRORS if page < length => format!("{}, lines {range}", snapshot.error_count()),
                ERRORS => snapshot.error_count().to_string(),
                _ if page < length => range,
                _ => length.to_string(),
            };
            lines.push(rule(format!(" {}: {extent} ", TITLES[pane]), pane == self.focus, width));
            match snapshot.tables.get(pane) {
                _ if length == 0 => {}
                Some(table) => lines.extend(table.lines(shown, width)),
                None => lines.extend_from_slice(&errors[shown]),
            }
        }
        lines
    }

    /// The rows of each pane that is shown. Only the chosen one is, if not all have room for a row.
    fn share(&self, lengths: [usize; PANES], height: usize) -> [Option<usize>; PANES] {
        let frame = |pane: usize| 1 + usize::from(pane != ERRORS && lengths[pane] > 0);
        let mut pages = lengths.map(|length| length.min(1));
        let least: usize = (0..PANES).map(|pane| frame(pane) + pages[pane]).sum();
        if self.is_zoomed || height < least {
            let page = height.saturating_sub(frame(self.focus)).max(1).min(lengths[self.focus]);
            return std::array::from_fn(|pane| (pane == self.focus).then_some(page));
        }
        let mut spare = height - least;
        for pane in TURNS.into_iter().cycle().take(TURNS.len() * spare) {
            if spare > 0 && pages[pane] < lengths[pane] {
                pages[pane] += 1;
                spare -= 1;
            }
        }
        pages.map(Some)
    }
}

/// The chosen pane's differs in more than colour.
fn rule(title: String, is_chosen: bool, width: usize) -> Line<'static> {
    let (stroke, line, label) = match is_chosen {
        true => ("═", Style::new().cyan(), Style::new().cyan().bold().reversed()),
        false => ("─", Style::new().dim(), Style::new().bold()),
    };
    let rest = Span::styled(stroke.repeat(width), line);
    Line::from(vec![Span::styled(stroke, line), Span::styled(title, label), rest])
}

/// As many items as fit on a line, and the number of the others.
fn list(label: &'static str, items: &[Span<'static>], width: usize) -> Option<Line<'static>> {
    let (first, others) = items.split_first()?;
    let mut line = Line::from(vec![label.bold(), first.clone()]);
    for (index, item) in others.iter().enumerate() {
        let left = others.len() - index;
        let note = format!("  +{left} more");
        if line.width() + 3 + item.width() + if left > 1 { note.len() } else { 0 } > width {
            line.push_span(note);
            break;
        }
        line.extend([" │ ".dim(), item.clone()]);
    }
    Some(line)
}
