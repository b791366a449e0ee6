//! Measures one row on several devices in turns, and compares each with the peer.

use anyhow::Result;
use clap::ValueEnum;
use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Map, Value};

use super::{Options, median};

/// What a row is measured on.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Device {
    /// A mirrored swapmeet volume
    Mirrored,
    /// A packed swapmeet volume
    Packed,
    /// zram with zstd, which needs no network
    Zram,
    /// md-raid1 over NVMe-oF
    Peer,
}

/// One of the figures that each turn of a row gives.
#[derive(PartialEq, Eq)]
pub(super) struct Column {
    /// The figure's name in JSON.
    pub(super) key: &'static str,
    pub(super) heading: &'static str,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// A figure that is compared with the peer's, and of which more is better.
    Rate,
    /// A figure that is compared with the peer's, and of which less is better.
    Time,
    /// A figure that is not compared.
    Detail,
}

/// One row's results. Its first column is the one that a chart shows.
pub(super) struct Comparison {
    pub(super) name: &'static str,
    pub(super) columns: &'static [Column],
    /// Each device, with a cell for each column.
    pub(super) sides: Vec<(Device, Vec<Cell>)>,
}

pub(super) struct Cell {
    /// The median over the rounds.
    pub(super) value: f64,
    /// For swapmeet, the median of each round's ratio to the peer. Ratios are taken within a round
    /// because a machine's speed drifts between rounds.
    pub(super) ratio: Option<f64>,
}

impl Device {
    pub(super) const LAYOUTS: [Self; 2] = [Self::Mirrored, Self::Packed];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Mirrored => "mirrored",
            Self::Packed => "packed",
            Self::Zram => "zram",
            Self::Peer => "peer",
        }
    }

    pub(super) fn is_swapmeet(self) -> bool {
        Self::LAYOUTS.contains(&self)
    }
}

impl Column {
    pub(super) const fn new(key: &'static str, heading: &'static str, kind: Kind) -> Self {
        Self { key, heading, kind }
    }
}

impl Comparison {
    /// Calls `measure` for each of `devices` in every round.
    pub(super) fn measure<const N: usize>(
        options: &Options,
        name: &'static str,
        columns: &'static [Column; N],
        devices: &[Device],
        mut measure: impl FnMut(Device) -> Result<[f64; N]>,
    ) -> Result<Self> {
        let mut rounds = vec![Vec::new(); devices.len()];
        let medians = options.take_turns(devices.len(), |side| {
            let (figures, device) = (measure(devices[side])?, devices[side].name());
            eprintln!("{name:<26} {device:<8} {:>10.1} {}", figures[0], columns[0].key);
            rounds[side].push(figures);
            Ok(figures)
        })?;
        let peer = devices.iter().position(|&it| it == Device::Peer);
        let cell = |side: usize, column: usize| {
            let is_compared = devices[side].is_swapmeet() && columns[column].kind != Kind::Detail;
            let ratio = peer.filter(|_| is_compared).map(|peer| {
                let pairs = rounds[side].iter().zip(&rounds[peer]);
                median(pairs.map(|(ours, theirs)| ours[column] / theirs[column]).collect())
            });
            Cell { value: medians[side][column], ratio }
        };
        let side = |side| (devices[side], (0..N).map(|column| cell(side, column)).collect());
        Ok(Self { name, columns, sides: (0..devices.len()).map(side).collect() })
    }

    /// The ratio of `device` to the peer in `column`, if both were measured.
    pub(super) fn ratio(&self, device: Device, column: usize) -> Option<f64> {
        self.sides.iter().find(|it| it.0 == device)?.1[column].ratio
    }

    /// How many times as fast as the peer `device` is, by the first column.
    pub(super) fn speedup(&self, device: Device) -> Option<f64> {
        let ratio = self.ratio(device, 0)?;
        Some(if self.columns[0].kind == Kind::Time { ratio.recip() } else { ratio })
    }
}

/// In JSON, a row has an object for each device. The mirrored volume's object is called `swapmeet`,
/// and its speedup `ratio`, since those names have been released.
impl Serialize for Comparison {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut row = serializer.serialize_map(None)?;
        row.serialize_entry("name", self.name)?;
        row.serialize_entry("ratio", &self.speedup(Device::Mirrored))?;
        for (device, cells) in &self.sides {
            let mut figures = Map::new();
            for (Column { key, .. }, cell) in self.columns.iter().zip(cells) {
                figures.insert((*key).to_owned(), cell.value.into());
                figures.extend(cell.ratio.map(|it| (format!("{key}_ratio"), Value::from(it))));
            }
            let key = if *device == Device::Mirrored { "swapmeet" } else { device.name() };
            row.serialize_entry(key, &figures)?;
        }
        row.end()
    }
}
