//! Draws a progress bar through the log, so that a terminal that is not being read holds nobody up.

use std::io;
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle, TermLike};
use swapmeet_host::logging;

const REDRAWS_PER_SECOND: u8 = 20;

/// Collects the text of each redraw of the bar, and gives that to the log in one write.
#[derive(Debug, Default)]
struct Terminal {
    frame: Mutex<String>,
    has_drawn: AtomicBool,
}

/// A bar that counts up to `bytes`. The bar is drawn in the log, if the log is a terminal.
pub fn progress_bar(activity: &'static str, bytes: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {binary_bytes} of {binary_total_bytes}");
    ProgressBar::with_draw_target(Some(bytes), target())
        .with_message(activity)
        .with_style(style.expect("the template is sound"))
}

/// Where the progress bar is drawn: in the log if that is a terminal which can move its cursor, and
/// otherwise nowhere.
fn target() -> ProgressDrawTarget {
    let is_dumb = std::env::var_os("TERM").is_none_or(|kind| kind == "dumb");
    if is_dumb || logging::terminal_columns().is_none() {
        return ProgressDrawTarget::hidden();
    }
    ProgressDrawTarget::term_like_with_hz(Box::<Terminal>::default(), REDRAWS_PER_SECOND)
}

impl Terminal {
    fn move_cursor(&self, steps: usize, direction: char) -> io::Result<()> {
        if steps == 0 { Ok(()) } else { self.write_str(&format!("\x1b[{steps}{direction}")) }
    }
}

impl TermLike for Terminal {
    fn width(&self) -> u16 {
        logging::terminal_columns().unwrap_or(80)
    }

    fn move_cursor_up(&self, steps: usize) -> io::Result<()> {
        self.move_cursor(steps, 'A')
    }

    fn move_cursor_down(&self, steps: usize) -> io::Result<()> {
        self.move_cursor(steps, 'B')
    }

    fn move_cursor_right(&self, steps: usize) -> io::Result<()> {
        self.move_cursor(steps, 'C')
    }

    fn move_cursor_left(&self, steps: usize) -> io::Result<()> {
        self.move_cursor(steps, 'D')
    }

    fn write_line(&self, text: &str) -> io::Result<()> {
        self.write_str(&format!("{text}\n"))
    }

    fn write_str(&self, text: &str) -> io::Result<()> {
        self.frame.lock().unwrap_or_else(PoisonError::into_inner).push_str(text);
        Ok(())
    }

    fn clear_line(&self) -> io::Result<()> {
        self.write_str("\r\x1b[2K")
    }

    fn flush(&self) -> io::Result<()> {
        let frame = mem::take(&mut *self.frame.lock().unwrap_or_else(PoisonError::into_inner));
        self.has_drawn.fetch_or(!frame.is_empty(), Relaxed);
        logging::write(frame.into_bytes());
        Ok(())
    }
}

/// Flushes the log, because the bar must be cleared before the command prints its result on the
/// same terminal. A worker waits here only for its parent's socket.
impl Drop for Terminal {
    fn drop(&mut self) {
        if self.has_drawn.load(Relaxed) {
            log::logger().flush();
        }
    }
}
