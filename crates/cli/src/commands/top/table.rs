//! A table that gives up its least useful columns to fit the terminal.

use std::ops::Range;

use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};

/// Where a column that can be cut stops giving way.
const SHORTEST_CUT: usize = 12;

/// A column's heading, and how it behaves when room is short.
pub struct Column {
    heading: &'static str,
    is_number: bool,
    can_be_cut: bool,
    /// Higher ranks are left out first.
    rank: u8,
}

/// A row's cells and their style.
pub struct Row {
    pub cells: Vec<String>,
    pub style: Style,
}

/// The columns and rows of one pane.
pub struct Table {
    pub columns: &'static [Column],
    pub rows: Vec<Row>,
}

impl Column {
    pub const fn word(heading: &'static str, rank: u8) -> Self {
        Self { heading, is_number: false, can_be_cut: false, rank }
    }

    pub const fn number(heading: &'static str, rank: u8) -> Self {
        Self { is_number: true, ..Self::word(heading, rank) }
    }

    pub const fn text(heading: &'static str, rank: u8) -> Self {
        Self { can_be_cut: true, ..Self::word(heading, rank) }
    }

    fn fit(&self, cell: &str, width: usize) -> String {
        let mut cell = cell.to_owned();
        if width_of(&cell) > width {
            while width_of(&cell) >= width && cell.pop().is_some() {}
            cell.push('…');
        }
        let padding = " ".repeat(width.saturating_sub(width_of(&cell)));
        if self.is_number { padding + &cell } else { cell + &padding }
    }
}

impl Table {
    /// The headings, and then these rows.
    pub fn lines(&self, shown: Range<usize>, room: usize) -> Vec<Line<'static>> {
        let rows = &self.rows[shown];
        let widths = self.widths(rows, room);
        let spare = room.saturating_sub(widths.iter().map(|(_, width)| width + 2).sum());
        let gap = if spare > 0 { "  " } else { " " };
        let line = |cell: &dyn Fn(usize) -> String| {
            let cells = widths.iter().map(|&(at, width)| self.columns[at].fit(&cell(at), width));
            Line::raw(cells.collect::<Vec<_>>().join(gap))
        };
        let headings = line(&|at| self.columns[at].heading.into()).bold();
        let rows = rows.iter().map(|row| line(&|at| row.cells[at].clone()).style(row.style));
        [headings].into_iter().chain(rows).collect()
    }

    /// The columns that fit, and their widths.
    fn widths(&self, rows: &[Row], room: usize) -> Vec<(usize, usize)> {
        let natural = |at: usize| {
            let cells = rows.iter().map(|row| width_of(&row.cells[at]));
            (at, cells.fold(self.columns[at].heading.len(), usize::max))
        };
        let mut widths: Vec<_> = (0..self.columns.len()).map(natural).collect();
        let slack = |&(at, width): &(usize, usize)| match self.columns[at].can_be_cut {
            true => width.saturating_sub(SHORTEST_CUT),
            false => 0,
        };
        let excess = |widths: &[(usize, usize)]| {
            widths.iter().map(|(_, width)| width + 1).sum::<usize>().saturating_sub(room + 1)
        };
        while widths.len() > 1 && excess(&widths) > widths.iter().map(slack).sum() {
            let least = (0..widths.len()).max_by_key(|index| self.columns[widths[*index].0].rank);
            widths.remove(least.unwrap_or_default());
        }
        for index in (0..widths.len()).rev() {
            widths[index].1 -= slack(&widths[index]).min(excess(&widths));
        }
        widths
    }
}

fn width_of(text: &str) -> usize {
    Span::raw(text).width()
}
