//! The benchmark's results, as text, JSON and a chart.

use std::fmt;

use serde::Serialize;
use swapmeet_lab::chart::Chart;

/// The results of one part of the benchmark.
#[derive(Default, Serialize)]
pub(super) struct Table {
    pub(super) name: &'static str,
    pub(super) method: String,
    pub(super) rows: Vec<Comparison>,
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
}

impl Table {
    pub(super) fn new(name: &'static str, method: String) -> Self {
        Self { name, method, ..Self::default() }
    }

    pub(super) fn add(&mut self, name: impl Into<String>, value: f64, unit: &'static str) {
        self.figures.push(Figure { name: name.into(), value, unit });
    }
}

pub(super) fn chart(tables: &[Table]) -> Chart<'static> {
    let groups = tables.iter().flat_map(|table| {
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
                "| swapmeet / peer | Ratio | IOPS | Median, µs | p99, µs | Borrower's CPU, µs \
                 | Donors' CPU, µs |\n|---|--:|--:|--:|--:|--:|--:|"
            )?;
        }
        for Comparison { name, ratio, swapmeet, peer } in &self.rows {
            write!(f, "| {name} | {ratio:.2} |")?;
            for (ours, theirs) in swapmeet.figures().into_iter().zip(peer.figures()) {
                write!(f, " {} / {} |", rounded(ours), rounded(theirs))?;
            }
            writeln!(f)?;
        }
        let line = |it: &Figure| writeln!(f, "- {}: {} {}", it.name, rounded(it.value), it.unit);
        self.figures.iter().try_for_each(line)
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
