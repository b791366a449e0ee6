//! How commands talk to a daemon: one line of JSON each way, over its socket in the run directory.

use std::fmt;
use std::io::{self, BufRead, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use serde::{Deserialize, Serialize};
use swapmeet_protocol::Name;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::holder::LockHolder;
pub use crate::report::{Report, SentReport};
use crate::run_dir::RunDir;

/// How long a command waits for a status. A host that is swapping hard is slow to run anything.
pub const STATUS_DEADLINE: Duration = Duration::from_secs(30);
const MAX_LINE_BYTES: u64 = 1 << 20;
const QUESTION_DEADLINE: Duration = Duration::from_secs(10);
/// How long a command waits for a parent to replace a worker that has died.
const RESTART_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a command waits on the socket before each check of why no answer has come.
const SILENCE_CHECK_INTERVAL: Duration = Duration::from_millis(500);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// A [`Question`] with its version. A running daemon may be older than the command that asks it, so
/// every question carries a version.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Versioned {
    V1(Question),
}

/// What a command asks a daemon.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Question {
    /// Report the volume's health and figures.
    Status,
    /// Stop serving the volume.
    Detach {
        /// True to fail the waiting I/O and cut off any users of the volume.
        force: bool,
    },
    /// Move the daemon to the installed program. The first release refuses this.
    Reload,
}

/// A daemon's answer to a [`Question`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    /// The report that was asked for.
    Status(Box<SentReport>),
    /// The volume has ended.
    Detached,
    /// The daemon now runs another program.
    Reloaded {
        /// The program's path.
        program: String,
        /// The program's release.
        version: Name,
    },
    /// The daemon cannot do as asked, for this reason.
    Refused(String),
}

pub(crate) type Questions = mpsc::Receiver<(Question, Caller)>;

/// A command that is waiting for its answer.
pub(crate) struct Caller(UnixStream);

/// A volume whose daemon gives no answer. `swapmeet status --json` prints this in place of a
/// report.
#[derive(Debug, Serialize)]
pub struct Unanswered {
    /// The volume's name on this host.
    pub name: Name,
    /// What is wrong with the daemon.
    pub state: DaemonState,
    /// A message that says what is wrong with the daemon, and what to do about it.
    pub reason: String,
    /// The process id of the worker, if there is one and it can be seen.
    pub worker_pid: Option<u32>,
}

/// Why a daemon gives no answer.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DaemonState {
    /// A signal such as SIGSTOP has stopped the daemon's worker.
    Stopped,
    /// The worker is running, but has not answered in time.
    Unresponsive,
    /// The daemon has died and left its state file behind.
    Dead,
}

/// Asks the daemon that serves `name`. Returns `None` if there is none. `on_silence` is called
/// again and again while no answer comes, and ends the wait by failing.
pub fn ask(
    run_dir: &RunDir,
    name: &Name,
    question: Question,
    mut on_silence: impl FnMut() -> anyhow::Result<()>,
) -> anyhow::Result<Option<Answer>> {
    let mut deadline_for_a_new_worker = None;
    loop {
        match ask_once(run_dir, name, question, &mut on_silence)? {
            None if run_dir.state_file(name).exists()
                && Instant::now()
                    < *deadline_for_a_new_worker
                        .get_or_insert(Instant::now() + RESTART_TIMEOUT) =>
            {
                std::thread::sleep(PAUSE_AFTER_ERROR);
            }
            answer => return Ok(answer),
        }
    }
}

/// Asks the daemon that serves `name` for its status. Returns `None` if there is no daemon. Fails
/// with [`Unanswered`] if the worker is stopped, or has not answered within `time_limit`.
pub fn report(
    run_dir: &RunDir,
    name: &Name,
    time_limit: Duration,
) -> anyhow::Result<Option<Report>> {
    let start = Instant::now();
    let on_silence = || {
        ensure_not_stopped(run_dir, name)?;
        if start.elapsed() < time_limit {
            return Ok(());
        }
        bail!(Unanswered {
            name: name.clone(),
            state: DaemonState::Unresponsive,
            reason: format!(
                "the daemon that serves {name} did not answer. See its log, or use `swapmeet \
                 detach {name} --force`"
            ),
            worker_pid: LockHolder::of(&run_dir.lock_file(name)).map(|worker| worker.pid),
        })
    };
    Ok(match ask(run_dir, name, Question::Status, on_silence)? {
        Some(Answer::Status(report)) => Some((*report).into()),
        _ => None,
    })
}

/// The reports of all daemons in `run_dir`. `warn` gets an error for each that does not answer.
pub fn report_all(
    run_dir: &RunDir,
    mut warn: impl FnMut(anyhow::Error),
) -> anyhow::Result<Vec<Report>> {
    let unreadable = || format!("use sudo, because {:?} cannot be read", run_dir.path());
    let names = run_dir.names().with_context(unreadable)?;
    let report = |name| match report(run_dir, name, STATUS_DEADLINE) {
        Ok(None) if run_dir.state_file(name).exists() => Err(not_served(run_dir, name)),
        outcome => outcome,
    };
    Ok(names.iter().filter_map(|name| report(name).map_err(&mut warn).ok()?).collect())
}

/// Fails with [`Unanswered`] if the worker that serves `name` is stopped.
pub fn ensure_not_stopped(run_dir: &RunDir, name: &Name) -> anyhow::Result<()> {
    let worker = LockHolder::of(&run_dir.lock_file(name)).filter(LockHolder::is_stopped);
    let Some(LockHolder { pid, .. }) = worker else { return Ok(()) };
    bail!(Unanswered {
        name: name.clone(),
        state: DaemonState::Stopped,
        reason: format!(
            "the worker that serves {name} is stopped, so its I/O waits. Resume it with `kill -CONT \
             {pid}`, or use `swapmeet detach {name} --force`"
        ),
        worker_pid: Some(pid),
    })
}

fn ask_once(
    run_dir: &RunDir,
    name: &Name,
    question: Question,
    on_silence: &mut impl FnMut() -> anyhow::Result<()>,
) -> anyhow::Result<Option<Answer>> {
    use io::ErrorKind::{
        BrokenPipe, ConnectionRefused, ConnectionReset, Interrupted, NotFound, WouldBlock,
    };
    let mut stream = loop {
        match run_dir.connect(name, SILENCE_CHECK_INTERVAL) {
            Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => return Ok(None),
            // The socket's backlog is full of connections that the daemon has not accepted.
            Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => on_silence()?,
            stream => {
                break stream
                    .with_context(|| format!("use sudo, because {name} cannot be asked"))?;
            }
        }
    };
    let mut written = Some(stream.write_all(&to_line(&Versioned::V1(question))));
    let (mut reader, mut line) = (io::BufReader::new(stream.take(MAX_LINE_BYTES)), Vec::new());
    loop {
        match written.take().unwrap_or(Ok(())).and_then(|()| reader.read_until(b'\n', &mut line)) {
            Ok(_) if line.is_empty() => return Ok(None),
            Ok(_) => break,
            Err(error) => match error.kind() {
                BrokenPipe | ConnectionReset => return Ok(None),
                WouldBlock => on_silence()?,
                _ => bail!("the daemon that serves {name} cannot be asked: {error}"),
            },
        }
    }
    match serde_json::from_slice(&line).context("the daemon is of another release")? {
        Answer::Refused(reason) => bail!(reason),
        answer => Ok(Some(answer)),
    }
}

/// The error for a volume whose daemon is not there: it has died, or there never was one.
pub fn not_served(run_dir: &RunDir, name: &Name) -> anyhow::Error {
    if run_dir.state_file(name).exists() {
        let reason = format!(
            "the daemon that served {name} has died. Run its command again to recover, or use \
             `swapmeet detach {name} --force`"
        );
        let (name, state) = (name.clone(), DaemonState::Dead);
        return Unanswered { name, state, reason, worker_pid: None }.into();
    }
    let advice = run_dir.advice().unwrap_or("`swapmeet status` lists those that are");
    let host = format!("{}.", swapmeet_host::name());
    match name.as_str().strip_prefix(&host).filter(|local| !local.is_empty()) {
        Some(local) => anyhow!(
            "no volume called {name} is served on this host. If that is its name in the pool, \
             call it {local} here. {advice}"
        ),
        None => anyhow!("no volume called {name} is served on this host. {advice}"),
    }
}

/// Accepts connections on `listener`, and yields their questions until the receiver is dropped.
pub(crate) fn questions(listener: net::UnixListener) -> io::Result<Questions> {
    listener.set_nonblocking(true)?;
    let (listener, (sender, receiver)) = (UnixListener::from_std(listener)?, mpsc::channel(1));
    tokio::spawn(async move {
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => drop(tokio::spawn(read_question(Caller(stream), sender.clone()))),
                    Err(_) => sleep(PAUSE_AFTER_ERROR).await,
                },
                () = sender.closed() => return,
            }
        }
    });
    Ok(receiver)
}

/// Refuses every question on `listener` with `reason`, until the returned set is dropped.
pub fn refuse_all(listener: net::UnixListener, reason: String) -> io::Result<JoinSet<()>> {
    let mut questions = questions(listener)?;
    Ok(JoinSet::from_iter([async move {
        while let Some((_, caller)) = questions.recv().await {
            caller.answer(Answer::Refused(reason.clone())).await;
        }
    }]))
}

/// Reads one question from `caller` and passes it on, or refuses it if it cannot be parsed.
async fn read_question(mut caller: Caller, questions: mpsc::Sender<(Question, Caller)>) {
    let mut line = String::new();
    let mut reader = BufReader::new((&mut caller.0).take(1024));
    let _ = timeout(QUESTION_DEADLINE, reader.read_line(&mut line)).await;
    match serde_json::from_str(&line) {
        Ok(Versioned::V1(question)) => drop(questions.send((question, caller)).await),
        Err(_) => {
            let reason = "the daemon is of an older release, and does not know this question";
            caller.answer(Answer::Refused(reason.to_owned())).await;
        }
    }
}

impl AsFd for Caller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Caller {
    /// The command whose connection another process has passed on.
    pub(crate) fn of(socket: OwnedFd) -> io::Result<Self> {
        UnixStream::from_std(socket.into()).map(Self)
    }

    pub(crate) async fn answer(mut self, answer: Answer) {
        let _ = timeout(QUESTION_DEADLINE, self.0.write_all(&to_line(&answer))).await;
    }
}

impl fmt::Display for Unanswered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for Unanswered {}

impl fmt::Display for DaemonState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stopped => "stopped",
            Self::Unresponsive => "unresponsive",
            Self::Dead => "dead",
        })
    }
}

fn to_line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}
