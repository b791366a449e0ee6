//! Prints the nanoseconds of CPU that the engine takes for a 4 KiB read, with no network: one
//! line for each batch of reads.

use clap::Parser;
use swapmeet_volume::Geometry;

#[derive(Parser)]
struct Args {
    /// The volume's size
    #[arg(value_parser = swapmeet_cli::parse_size)]
    size: u64,
}

fn main() -> anyhow::Result<()> {
    let geometry = Geometry::new(Args::parse().size, None, 2)?;
    for time in swapmeet_tests::sim::engine::time_reads(geometry)? {
        println!("{}", time.as_nanos());
    }
    Ok(())
}
