//! What commands print: lines, tables and progress bars.

use std::mem;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use comfy_table::{Table, presets};
use swapmeet_protocol::{Bytes, Price};
use swapmeet_volume::Spec;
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

/// Awaits `work`, which creates the volume of `spec`. If that takes a while, a progress bar shows
/// how much the donors have granted.
pub(crate) async fn while_granting<T>(spec: &Spec, work: impl Future<Output = T>) -> T {
    let copies = spec.layout.copies();
    let (bytes, mut work) = (spec.base_bytes * u64::from(copies), pin!(work));
    let (bar, mut has_explained) = (swapmeet_cli::progress_bar("taking memory", bytes), false);
    loop {
        if let Ok(outcome) = timeout(REDRAW_INTERVAL, &mut work).await {
            bar.finish_and_clear();
            return outcome;
        } else if let granted @ 1.. = spec.granted_bytes.load(Relaxed) {
            bar.set_position(granted);
            if bar.is_hidden() && !mem::replace(&mut has_explained, true) {
                log::info!("donors are setting {} aside for {}", Bytes(bytes), spec.name);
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
