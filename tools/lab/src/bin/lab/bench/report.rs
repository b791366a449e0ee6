//! The benchmark's results, as text, JSON and a chart.

use std::fmt;

use serde::Serialize;
use swapmeet_lab::chart::Chart;

use super::comparison::{Cell, Column, Comparison, Device, Kind};

/// The results of one part of the benchmark.
#[derive(Default, Serialize)]
pub(super) struct Table {
    pub(super) name: &'static str,
    pub(super) method: String,
    pub(super) rows: Vec<Comparison>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) grid: Option<Grid>,
    pub(super) figures: Vec<Figure>,
}

#[derive(Serialize)]
pub(super) struct Figure {
    name: String,
    value: f64,
    unit: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    goal: Option<Goal>,
}

/// A bound that a figure should keep to. Missing it is reported, and does not fail the run.
#[derive(Serialize)]
struct Goal {
    relation: &'static str,
    bound: f64,
    is_met: bool,
}

/// Numbers in named rows. The first column's heading is that of the rows' names.
#[derive(Serialize)]
pub(super) struct Grid {
    pub(super) columns: Vec<String>,
    rows: Vec<(String, Vec<f64>)>,
}

impl Table {
    pub(super) fn new(name: &'static str, method: String) -> Self {
        Self { name, method, ..Self::default() }
    }

    pub(super) fn add(&mut self, name: impl Into<String>, value: f64, unit: &'static str) {
        self.figures.push(Figure { name: name.into(), value, unit, goal: None });
    }

    /// Adds a figure that should be at most `bound`.
    pub(super) fn at_most(
        &mut self,
        name: impl Into<String>,
        value: f64,
        bound: f64,
        unit: &'static str,
    ) {
        let goal = Some(Goal { relation: "at most", bound, is_met: value <= bound });
        self.figures.push(Figure { name: name.into(), value, unit, goal });
    }

    /// Adds a figure that should be at least `bound`.
    pub(super) fn at_least(
        &mut self,
        name: impl Into<String>,
        value: f64,
        bound: f64,
        unit: &'static str,
    ) {
        let goal = Some(Goal { relation: "at least", bound, is_met: value >= bound });
        self.figures.push(Figure { name: name.into(), value, unit, goal });
    }

    /// Adds the goal that the ratio of `device` to the peer, in one column of `row`, is `bound` or
    /// better. Adds nothing unless both were measured.
    pub(super) fn judge(&mut self, row: &Comparison, device: Device, column: usize, bound: f64) {
        let Some(ratio) = row.ratio(device, column) else { return };
        let Column { heading, kind, .. } = row.columns[column];
        let figure = heading.split(',').next().unwrap_or_default();
        let name = format!("{}, {}: {figure}", row.name, device.name());
        let add = if kind == Kind::Time { Self::at_most } else { Self::at_least };
        add(self, name, ratio, bound, "times the peer's");
    }
}

impl Grid {
    pub(super) fn new(columns: impl IntoIterator<Item = String>) -> Self {
        Self { columns: columns.into_iter().collect(), rows: Vec::new() }
    }

    pub(super) fn add(&mut self, name: impl Into<String>, values: impl IntoIterator<Item = f64>) {
        self.rows.push((name.into(), values.into_iter().collect()));
    }
}

/// A chart of the rows that compare swapmeet with a peer.
pub(super) fn chart(tables: &[Table]) -> Chart<'static> {
    let rows = tables.iter().flat_map(|table| table.rows.iter().map(|row| (table.name, row)));
    let groups = rows.filter_map(|(table, row)| {
        let speedups = Device::LAYOUTS.map(|it| row.speedup(it));
        let bars = [Some(1.0)].into_iter().chain(speedups).map(|it| it.unwrap_or(f64::NAN));
        let name = format!("{table}, {}", row.name);
        speedups.iter().any(Option::is_some).then(|| (name, bars.collect()))
    });
    let title = "Speed as a multiple of the peer's (for page faults, by their p99)";
    Chart { title, series: vec!["Peer", "Mirrored", "Packed"], groups: groups.collect() }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "## {}\n\n{}\n", self.name, self.method)?;
        for rows in self.rows.chunk_by(|one, other| one.columns == other.columns) {
            let headings = Vec::from_iter(rows[0].columns.iter().map(|it| it.heading));
            let rules = "--:|".repeat(headings.len());
            writeln!(f, "| Row | Device | {} |\n|---|---|{rules}", headings.join(" | "))?;
            for Comparison { name, sides, .. } in rows {
                for (device, cells) in sides {
                    let cells = Vec::from_iter(cells.iter().map(Cell::to_string));
                    writeln!(f, "| {name} | {} | {} |", device.name(), cells.join(" | "))?;
                }
            }
            writeln!(f)?;
        }
        if let Some(grid) = &self.grid {
            writeln!(f, "{grid}")?;
        }
        self.figures.iter().try_for_each(|figure| writeln!(f, "- {figure}"))
    }
}

impl fmt::Display for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules = "--:|".repeat(self.columns.len() - 1);
        writeln!(f, "| {} |\n|---|{rules}", self.columns.join(" | "))?;
        self.rows.iter().try_for_each(|(name, values)| {
            let cells = Vec::from_iter(values.iter().copied().map(rounded));
            writeln!(f, "| {name} | {} |", cells.join(" | "))
        })
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} {}", self.name, rounded(self.value), self.unit)?;
        let Some(Goal { relation, bound, is_met }) = self.goal else { return Ok(()) };
        let verdict = if is_met { "met" } else { "MISSED" };
        write!(f, " (the goal of {relation} {} is {verdict})", rounded(bound))
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", rounded(self.value))?;
        self.ratio.map_or(Ok(()), |ratio| write!(f, " ({ratio:.2}×)"))
    }
}

fn rounded(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}
