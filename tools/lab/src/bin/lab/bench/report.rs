//! The benchmark's results, as text, JSON and a chart.

use std::fmt;

use serde::Serialize;
use swapmeet_lab::chart::Chart;

/// The two sides of a comparison between swapmeet and other software.
pub(super) const PEER_SIDES: [&str; 2] = ["swapmeet", "peer"];

/// The results of one part of the benchmark.
#[derive(Default, Serialize)]
pub(super) struct Table {
    pub(super) name: &'static str,
    pub(super) method: String,
    /// What each of `rows` compares. A row calls the first side `swapmeet` and the second `peer`.
    pub(super) sides: [&'static str; 2],
    pub(super) rows: Vec<Comparison>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) grid: Option<Grid>,
    pub(super) figures: Vec<Figure>,
}

#[derive(Serialize)]
pub(super) struct Comparison {
    pub(super) name: &'static str,
    /// The median of the rounds' ratios of IOPS, since a machine's speed drifts between rounds.
    pub(super) ratio: f64,
    pub(super) swapmeet: Speed,
    pub(super) peer: Speed,
}

/// One system's figures for one fio job. Each figure is the median over the rounds.
#[derive(Serialize)]
pub(super) struct Speed {
    pub(super) iops: f64,
    pub(super) median_us: f64,
    pub(super) p99_us: f64,
    pub(super) borrower_cpu_us: f64,
    pub(super) donors_cpu_us: f64,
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
    rows: Vec<(&'static str, Vec<f64>)>,
}

impl Table {
    pub(super) fn new(name: &'static str, method: String) -> Self {
        Self { name, method, sides: PEER_SIDES, ..Self::default() }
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

    /// Adds a row whose ratio should be at least `bound`.
    pub(super) fn judge(&mut self, row: Comparison, bound: f64) {
        self.at_least(row.name, row.ratio, bound, "times as fast");
        self.rows.push(row);
    }
}

impl Grid {
    pub(super) fn new(columns: impl IntoIterator<Item = String>) -> Self {
        Self { columns: columns.into_iter().collect(), rows: Vec::new() }
    }

    pub(super) fn add(&mut self, name: &'static str, values: impl IntoIterator<Item = f64>) {
        self.rows.push((name, values.into_iter().collect()));
    }
}

/// A chart of the rows that compare swapmeet with other software.
pub(super) fn chart(tables: &[Table]) -> Chart<'static> {
    let groups = tables.iter().filter(|it| it.sides == PEER_SIDES).flat_map(|table| {
        table.rows.iter().map(|row| (format!("{}, {}", table.name, row.name), vec![1.0, row.ratio]))
    });
    let title = "IOPS with two copies, as a multiple of the peer's";
    Chart { title, series: vec!["Peer", "swapmeet"], groups: groups.collect() }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "## {}\n\n{}\n", self.name, self.method)?;
        if !self.rows.is_empty() {
            writeln!(
                f,
                "| {} | Ratio | IOPS | Median, µs | p99, µs | Borrower's CPU, µs \
                 | Donors' CPU, µs |\n\
                 |---|--:|--:|--:|--:|--:|--:|",
                self.sides.join(" / ")
            )?;
        }
        for Comparison { name, ratio, swapmeet, peer } in &self.rows {
            write!(f, "| {name} | {ratio:.2} |")?;
            for (ours, theirs) in swapmeet.figures().into_iter().zip(peer.figures()) {
                write!(f, " {} / {} |", rounded(ours), rounded(theirs))?;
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

impl Speed {
    pub(super) fn new([iops, median_us, p99_us, borrower_cpu_us, donors_cpu_us]: [f64; 5]) -> Self {
        Self { iops, median_us, p99_us, borrower_cpu_us, donors_cpu_us }
    }

    fn figures(&self) -> [f64; 5] {
        [self.iops, self.median_us, self.p99_us, self.borrower_cpu_us, self.donors_cpu_us]
    }
}

fn rounded(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}
