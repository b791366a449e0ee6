//! Runs the market's scenarios, and prints their results as a table and a chart.

use std::path::PathBuf;
use std::{fs, thread};

use anyhow::{Result, ensure};
use clap::Parser;
use swapmeet_lab::chart::Chart;
use swapmeet_tests::sim::market::{self, Outcome, Trace};
use swapmeet_tests::sim::offload;

/// How many reads each tenant makes from its trace.
const READS: u32 = 30_000_000;

/// Simulates the market, and compares it with an even split and with the best.
#[derive(Parser)]
struct Args {
    /// A folder of traces, NAME.txt.xz, whose lines are PAGE or PAGE COUNT. Each is one tenant
    traces: PathBuf,
    /// The pools that they share, in MiB
    #[arg(long, value_delimiter = ',', default_value = "256,1024,1536,2048")]
    pools: Vec<u16>,
    /// How many donors the large pool has, or 0 for none
    #[arg(long, default_value_t = 100)]
    donors: u16,
    /// Divides the large pool's sizes and rates. A power of two up to 512
    #[arg(long, default_value_t = 16)]
    scale: u32,
    /// Also replay one page in N over NBD, with real programs and a pool of 1 GiB / N
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=32))]
    replay: Option<u16>,
    /// Where to draw the chart, as SVG
    #[arg(long)]
    chart: Option<PathBuf>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(
        args.scale.is_power_of_two() && args.scale <= 512,
        "--scale is a power of two up to 512"
    );
    let mut paths = Vec::from_iter(fs::read_dir(&args.traces)?.flatten().map(|it| it.path()));
    paths.retain(|path| path.extension().is_some_and(|it| it == "xz"));
    paths.sort();
    let traces = paths.iter().map(|path| Trace::read(path)).collect::<Result<Vec<_>>>()?;
    ensure!(!traces.is_empty(), "there is no NAME.txt.xz in {:?}", args.traces);
    let mut rows = Vec::new();
    thread::scope(|scope| {
        let large = scope.spawn(|| large_pool(args.donors, args.scale));
        for (path, trace) in paths.iter().zip(&traces) {
            let name = path.file_prefix().unwrap_or_default().display();
            println!(
                "The curve of {name} has a mean absolute error of {:.4}",
                market::estimate_error(trace)
            );
        }
        for &mib in &args.pools {
            rows.push((
                format!("Traces, {mib} MiB"),
                market::tenants_on_traces(&traces, mib, READS),
            ));
        }
        rows.extend(large.join().unwrap_or_default());
    });
    rows.extend(
        ["Firm", "Firm, shifted"].map(String::from).into_iter().zip(market::firm_volumes()),
    );
    let names = ["second hour", "settled", "shifting"].map(|it| format!("Offloading, {it}"));
    rows.extend(names.into_iter().zip(offload::offloading(100, 1)));
    if let Some(one_in) = args.replay {
        let programs = std::env::current_exe()?.with_file_name("");
        let outcome = market::replay(&programs, &traces, 1024, READS, one_in)?;
        rows.push(("Traces, 1024 MiB, real".to_owned(), outcome));
    }

    println!(
        "\n| | Even | Market | Best | Share of the best gain | Slabs moved in a minute |\n|---|--:|--:|--:|--:|--:|"
    );
    for (name, it @ Outcome { even, market, best, moved }) in &rows {
        let gain = 100.0 * it.gain();
        let moved = moved.map(|it| format!("{:.1}%", 100.0 * it)).unwrap_or_default();
        println!("| {name} | {even:.4} | {market:.4} | {best:.4} | {gain:.0}% | {moved} |");
    }
    let bars =
        |(name, it): (String, Outcome)| (name, vec![1.0, it.market / it.even, it.best / it.even]);
    let chart = Chart {
        title: "Misses or stall, as a share of those with an even split (simulated unless real)",
        series: vec!["Even", "Market", "Best"],
        groups: rows.into_iter().map(bars).collect(),
    };
    args.chart.map_or(Ok(()), |path| chart.draw(&path))
}

fn large_pool(donors: u16, scale: u32) -> Vec<(String, Outcome)> {
    if donors == 0 {
        return Vec::new();
    }
    for donors in [donors, donors.saturating_mul(10)] {
        println!(
            "Among {donors} donors, each gossips {:.0} bytes a second",
            market::gossip_bytes_per_second(donors)
        );
    }
    let names = ["", ", shifted", ", a tenth dead"].map(|it| format!("{donors} donors{it}"));
    names.into_iter().zip(market::many_tenants(donors, scale)).collect()
}
