//! Tables and progress bars for people, and JSON for scripts.

use std::io::{self, Write};

use anyhow::Context;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use swapmeet_protocol::Price;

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

/// A reader that has seen enough is no error.
pub(crate) fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot print"),
    }
}

/// On standard error, if that is a terminal.
pub(crate) fn progress(activity: &'static str, bytes: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {binary_bytes} of {binary_total_bytes}");
    ProgressBar::new(bytes).with_message(activity).with_style(style.expect("the template is sound"))
}

/// Seconds of stall per second and GiB.
pub(crate) fn price(seconds: f64) -> String {
    if seconds >= Price::FIRM.seconds() { "any".to_owned() } else { format!("{seconds:.3}") }
}
