//! The full-screen display of `swapmeet top`: shows pages of text until the user quits.

use std::io::{self, Write};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue, style};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The terminal, in raw mode and on its alternate screen. Dropping this restores the terminal.
pub(crate) struct Screen(());

impl Screen {
    pub(crate) fn open() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self(());
        execute!(io::stdout(), terminal::EnterAlternateScreen, cursor::Hide)?;
        Ok(screen)
    }

    /// Keeps showing the latest page from `pages`, until the user presses q, Escape or Ctrl-C.
    pub(crate) fn show(&self, pages: &Receiver<String>) -> io::Result<()> {
        let mut page = String::new();
        loop {
            match event::poll(POLL_INTERVAL)?.then(event::read).transpose()? {
                Some(Event::Key(key)) if is_quit_key(key) => return Ok(()),
                Some(Event::Resize(..)) => draw(&page)?,
                _ => {}
            }
            if let Some(next) = pages.try_iter().last() {
                page = next.replacen('\n', " Press q to quit.\n", 1);
                draw(&page)?;
            }
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(io::stdout(), cursor::Show, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}

fn is_quit_key(KeyEvent { code, modifiers, .. }: KeyEvent) -> bool {
    matches!(
        (code, modifiers),
        (KeyCode::Char('q') | KeyCode::Esc, _) | (KeyCode::Char('c'), KeyModifiers::CONTROL)
    )
}

fn draw(page: &str) -> io::Result<()> {
    let ((columns, rows), mut output) = (terminal::size()?, io::stdout().lock());
    for (row, line) in (0..rows).zip(page.lines().chain(std::iter::repeat(""))) {
        let line =
            String::from_iter(line.chars().filter(|it| !it.is_control()).take(columns.into()));
        queue!(output, cursor::MoveTo(0, row), Clear(ClearType::CurrentLine), style::Print(line))?;
    }
    output.flush()
}
