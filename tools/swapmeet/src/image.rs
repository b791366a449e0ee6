//! What `export` and `import` share: a thread that passes batches of commands to a volume's queue.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, bail};
use indicatif::ProgressBar;
use rustix::event::{PollFd, PollFlags, Timespec};
use swapmeet_cli::TransportFlag;
use swapmeet_host::harden;
use swapmeet_protocol::Bytes;
use swapmeet_protocol::limits::PAGE_BYTES;
use swapmeet_queue::{BUFFER_BYTES, Command, DEPTH, IoError, Op, Queue, Tag, to_bytes, to_usize};
use swapmeet_volume::ServeOptions;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

/// The name of a file that stands for standard input or output.
pub(crate) const STANDARD_STREAM: &str = "-";
/// How long a page may wait for its donors.
const TIMEOUT: Duration = Duration::from_secs(20);
const COMMAND_PAGES: u64 = (BUFFER_BYTES / PAGE_BYTES) as u64;

/// A volume's queue, for a thread that may block. No command is in flight between two calls, so a
/// slow file or pipe never makes a donor seem silent.
pub(crate) struct Pages(Queue);

/// The options of a volume that is being exported or imported.
pub(crate) fn options(transport: TransportFlag) -> ServeOptions {
    let (transport, io_timeout) = (transport.into(), Some(TIMEOUT));
    ServeOptions { queues: 1, transport, io_timeout, ..ServeOptions::unattended() }
}

/// Runs `work`, unless SIGINT or SIGTERM comes first. `work` is then dropped, which undoes it. From
/// then on those signals are ignored.
pub(crate) async fn unless_interrupted<T>(
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        outcome = work => outcome,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("interrupted"),
    }
}

/// Runs `copy` with a progress bar that counts up to `bytes`. It gets a thread of its own, since it
/// may block for ever on a pipe.
pub(crate) async fn run_copy(
    queue: Queue,
    (activity, bytes): (&'static str, u64),
    copy: impl FnOnce(&mut Pages, &ProgressBar) -> anyhow::Result<()> + Send + 'static,
) -> anyhow::Result<()> {
    let (done, outcome) = oneshot::channel();
    let progress = swapmeet_cli::progress_bar(activity, bytes);
    let bar = progress.clone();
    harden::spawn(activity, move || drop(done.send(copy(&mut Pages(queue), &bar))))?;
    let outcome = outcome.await?;
    progress.finish_and_clear();
    outcome
}

/// The ranges of the consecutive pages, numbered from `first_page`, for which `are_data` is true.
/// Each range fits one command.
pub(crate) fn data_runs(first_page: u64, are_data: impl Iterator<Item = bool>) -> Vec<Range<u64>> {
    let mut runs = Vec::<Range<u64>>::new();
    for (page, _) in (first_page..).zip(are_data).filter(|(_, is_data)| *is_data) {
        match runs.last_mut() {
            Some(run) if run.end == page && page - run.start < COMMAND_PAGES => run.end += 1,
            _ => runs.push(page..page + 1),
        }
    }
    runs
}

impl Pages {
    /// The runs of `pages` that are no holes, as [`data_runs`] gives them.
    pub(crate) fn find_data(&mut self, pages: Range<u64>) -> anyhow::Result<Vec<Range<u64>>> {
        self.run(Op::FindHoles, std::slice::from_ref(&pages))?;
        let holes = &self.0.buffer(0)[..to_usize(pages.end - pages.start)];
        Ok(data_runs(pages.start, holes.iter().map(|&is_hole| is_hole == 0)))
    }

    /// Reads each of `runs`, and gives `take` its offset and its bytes, in order.
    pub(crate) fn read(
        &mut self,
        runs: &[Range<u64>],
        mut take: impl FnMut(u64, &[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        for batch in runs.chunks(DEPTH.into()) {
            self.run(Op::Read, batch)?;
            for (tag, run) in (0..).zip(batch) {
                take(to_bytes(run.start), self.buffer(tag, run))?;
            }
        }
        Ok(())
    }

    /// Writes each of `runs` from `bytes`, which start with `first_page`.
    pub(crate) fn write(
        &mut self,
        runs: &[Range<u64>],
        first_page: u64,
        bytes: &[u8],
    ) -> anyhow::Result<()> {
        for batch in runs.chunks(DEPTH.into()) {
            for (tag, run) in (0..).zip(batch) {
                let [start, end] =
                    [run.start, run.end].map(|it| to_usize(to_bytes(it - first_page)));
                self.buffer(tag, run).copy_from_slice(&bytes[start..end]);
            }
            self.run(Op::Write, batch)?;
        }
        Ok(())
    }

    fn buffer(&mut self, tag: Tag, run: &Range<u64>) -> &mut [u8] {
        &mut self.0.buffer(tag)[..to_usize(to_bytes(run.end - run.start))]
    }

    /// Carries out `op` on each of `batch`, under its index as the tag, and waits for them all.
    fn run(&mut self, op: Op, batch: &[Range<u64>]) -> anyhow::Result<()> {
        (0..)
            .zip(batch)
            .for_each(|(tag, pages)| self.0.submit(tag, Command { op, pages: pages.clone() }));
        let mut results = vec![None; batch.len()];
        loop {
            let pause = self.0.turn(true, |tag, result| results[usize::from(tag)] = Some(result));
            if results.iter().all(Option::is_some) {
                break;
            }
            let pause = Timespec::try_from(pause).context("the queue's pause is too long")?;
            let _if_interrupted =
                rustix::event::poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&pause));
        }
        let mut failures =
            batch.iter().zip(results).filter_map(|(run, it)| Some((run, it?.err()?)));
        let Some((run, error)) = failures.next() else { return Ok(()) };
        let (cause, remedy) = match error {
            IoError::Lost | IoError::Corrupt => (
                "no copy in reach is good".to_owned(),
                "Bring back any donor that is down. Otherwise attach the volume, and write or \
                 discard what cannot be read",
            ),
            _ => (error.to_string(), "See `swapmeet pool`, and try again when its donors answer"),
        };
        let [start, bytes] = [run.start, run.end - run.start].map(to_bytes);
        bail!("{cause}, within the {} from byte {start}. {remedy}", Bytes(bytes))
    }
}
