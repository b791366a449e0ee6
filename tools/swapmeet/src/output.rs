//! What commands print: lines, tables and progress bars.

use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use comfy_table::{Table, presets};
use swapmeet_daemon::layouts::PackedSpec;
use swapmeet_protocol::{Bytes, Name, Price, Record};
use swapmeet_volume::{Change, NewVolume, Spec};
use tokio::time::timeout;

const REDRAW_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// How far the donors have come in granting a new volume's slabs.
pub(crate) struct Granting {
    name: Name,
    /// What the donors will grant. A packed volume takes more if it has few donors.
    expected_bytes: u64,
    granted_bytes: Arc<AtomicU64>,
}

impl Granting {
    /// The progress of the mirrored volume of `spec`.
    pub(crate) fn of(spec: &Spec) -> Self {
        let expected_bytes = spec.base_bytes * u64::from(spec.layout.copies());
        Self { name: spec.name.clone(), expected_bytes, granted_bytes: spec.granted_bytes.clone() }
    }

    /// The progress of a packed `volume` of `spec`.
    pub(crate) fn of_packed(volume: &NewVolume, spec: &PackedSpec) -> Self {
        let granted_bytes = volume.granted_bytes.clone();
        Self { name: volume.name.clone(), expected_bytes: spec.first_bytes(), granted_bytes }
    }

    /// The progress of the slabs that `change` adds to the volume of `record`.
    pub(crate) fn of_growth(record: &Record, change: &Change) -> Self {
        let added_bytes = change.size_bytes.unwrap_or(0).saturating_sub(record.size_bytes);
        let copies = change.copies.unwrap_or(record.layout.copies());
        let expected_bytes = added_bytes.saturating_mul(copies.into());
        Self { name: record.name.clone(), expected_bytes, granted_bytes: Arc::default() }
    }

    /// The count that the work must raise as donors grant memory.
    pub(crate) fn granted_bytes(&self) -> Arc<AtomicU64> {
        self.granted_bytes.clone()
    }

    /// Awaits `work`, which creates or grows the volume. If that takes a while, a progress bar
    /// shows how much the donors have granted.
    pub(crate) async fn show_during<T>(self, work: impl Future<Output = T>) -> T {
        let Self { name, expected_bytes, granted_bytes } = self;
        let bar = swapmeet_cli::progress_bar("taking memory", expected_bytes);
        let (mut work, mut has_explained) = (pin!(work), false);
        loop {
            if let Ok(outcome) = timeout(REDRAW_INTERVAL, &mut work).await {
                bar.finish_and_clear();
                return outcome;
            } else if let granted @ 1.. = granted_bytes.load(Relaxed) {
                bar.set_length(expected_bytes.max(granted));
                bar.set_position(granted);
                if bar.is_hidden() && !mem::replace(&mut has_explained, true) {
                    log::info!(
                        "donors are setting about {} aside for {name}",
                        Bytes(expected_bytes)
                    );
                }
            }
        }
    }
}

/// Formats a duration with about three digits. NaN, which is the mean latency of no requests, is
/// shown as a dash.
pub(crate) fn time(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.0} µs", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        ..f64::INFINITY => format!("{seconds:.1} s"),
        _ => "-".to_owned(),
    }
}

/// Formats a price, in seconds of stall per second for one GiB. The highest price, which swap and
/// named volumes have, is shown as `any`.
pub(crate) fn price(seconds: f64) -> String {
    if seconds >= Price::FIRM.seconds() { "any".to_owned() } else { format!("{seconds:.3}") }
}

/// Formats a cost: the bytes of the pool that a volume takes for each byte that it stores. A volume
/// that stores nothing has none, which is shown as a dash.
pub(crate) fn cost(cost: Option<f64>) -> String {
    cost.map_or("-".to_owned(), |cost| format!("{cost:.2}"))
}
