//! Prints the nanoseconds of CPU that an engine takes for a 4 KiB page, with no network: one line
//! for each batch of pages.

use clap::Parser;
use swapmeet_packed::Codec;
use swapmeet_tests::sim::engine::{PackedTimes, time_packed, time_reads};
use swapmeet_volume::Geometry;

#[derive(Parser)]
enum Command {
    /// Print the time for a read of a mirrored volume
    Mirrored {
        /// The volume's size
        #[arg(value_parser = swapmeet_cli::parse_size)]
        size: u64,
    },
    /// Print the times for a write, its codec and cipher alone, a read, and its codec and cipher
    Packed {
        #[arg(value_parser = ["zstd", "lz4", "none"])]
        codec: String,
    },
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Mirrored { size } => {
            for time in time_reads(Geometry::new(size, None, 2)?)? {
                println!("{}", time.as_nanos());
            }
        }
        Command::Packed { codec } => {
            let codec = match codec.as_str() {
                "zstd" => Codec::Zstd,
                "lz4" => Codec::Lz4,
                _ => Codec::None,
            };
            for PackedTimes { write, read } in time_packed(codec)? {
                let times = [write[0], write[1], read[0], read[1]];
                println!("{}", times.map(|time| time.as_nanos().to_string()).join(" "));
            }
        }
    }
    Ok(())
}
