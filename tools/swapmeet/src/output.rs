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

/// Shows how far `work` has come with the slabs of `spec`, once it has taken a while.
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

/// With three digits or so. That of no requests is a dash.
pub(crate) fn time(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.0} µs", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        ..f64::INFINITY => format!("{seconds:.1} s"),
        _ => "-".to_owned(),
    }
}

/// Seconds of stall per second and GiB.
pub(crate) fn price(seconds: f64) -> String {
    if seconds >= Price::FIRM.seconds() { "any".to_owned() } else { format!("{seconds:.3}") }
}
