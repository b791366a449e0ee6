//! How commands talk to a daemon: one line of JSON each way, over its socket in the run directory.

use std::io::{self, BufRead, Read, Write};
use std::os::unix::net;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use serde::{Deserialize, Serialize};
use swapmeet_protocol::{Kind, Name};
use swapmeet_volume::Status;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::run_dir::RunDir;

const MAX_LINE_BYTES: u64 = 1 << 20;
const QUESTION_DEADLINE: Duration = Duration::from_secs(10);
/// For a parent to replace a worker that has died.
const RESTART_PATIENCE: Duration = Duration::from_secs(3);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// A daemon outlives upgrades of the command, so every question says which version it is in.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Versioned {
    V1(Question),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Question {
    Status,
    Detach { force: bool },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Answer {
    Status(Box<Report>),
    Detached,
    Refused(String),
}

/// What `swapmeet status --json` prints.
#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) name: Name,
    pub(crate) kind: Kind,
    /// The block device, or the NBD export's URI.
    pub(crate) device: String,
    pub(crate) worker_pid: u32,
    /// How often the queue threads have allocated while serving, which should be never.
    pub(crate) queue_allocations: u64,
    #[serde(flatten)]
    pub(crate) status: Status,
}

pub(crate) type Questions = mpsc::Receiver<(Question, Caller)>;

/// A command that is waiting for its answer.
pub(crate) struct Caller(UnixStream);

/// Asks the daemon that serves `name`. Returns `None` if there is none.
pub(crate) fn ask(
    run_dir: &RunDir,
    name: &Name,
    question: Question,
    deadline: Option<Duration>,
) -> anyhow::Result<Option<Answer>> {
    let deadline_for_a_new_worker = Instant::now() + RESTART_PATIENCE;
    loop {
        match ask_once(run_dir, name, question, deadline)? {
            None if run_dir.state_file(name).exists()
                && Instant::now() < deadline_for_a_new_worker =>
            {
                std::thread::sleep(PAUSE_AFTER_ERROR);
            }
            answer => return Ok(answer),
        }
    }
}

/// As [`ask`], for its status.
pub(crate) fn report(
    run_dir: &RunDir,
    name: &Name,
    deadline: Duration,
) -> anyhow::Result<Option<Report>> {
    Ok(match ask(run_dir, name, Question::Status, Some(deadline))? {
        Some(Answer::Status(report)) => Some(*report),
        _ => None,
    })
}

fn ask_once(
    run_dir: &RunDir,
    name: &Name,
    question: Question,
    deadline: Option<Duration>,
) -> anyhow::Result<Option<Answer>> {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound};
    let mut stream = match run_dir.connect(name) {
        Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => return Ok(None),
        stream => stream.with_context(|| format!("use sudo, because {name} cannot be asked"))?,
    };
    stream.set_read_timeout(deadline)?;
    let mut line = String::new();
    let read = (stream.write_all(&to_line(&Versioned::V1(question))))
        .and_then(|()| io::BufReader::new(stream.take(MAX_LINE_BYTES)).read_line(&mut line));
    match read.map_err(|error| error.kind()) {
        Ok(0) | Err(BrokenPipe | ConnectionReset) => return Ok(None),
        Err(_) => bail!("the daemon that serves {name} did not answer. See its log"),
        Ok(_) => {}
    }
    match serde_json::from_str(&line).context("the daemon is of another release")? {
        Answer::Refused(reason) => bail!(reason),
        answer => Ok(Some(answer)),
    }
}

pub(crate) fn not_served(run_dir: &RunDir, name: &Name) -> anyhow::Error {
    if run_dir.state_file(name).exists() {
        return anyhow!(
            "the daemon that served {name} has died. Run its command again to recover, or use \
             `swapmeet detach {name} --force`"
        );
    }
    let advice = run_dir.advice().unwrap_or("`swapmeet status` lists those that are");
    anyhow!("no volume called {name} is served on this host. {advice}")
}

/// The questions that arrive on `listener`.
pub(crate) fn questions(listener: net::UnixListener) -> io::Result<Questions> {
    listener.set_nonblocking(true)?;
    let (listener, (sender, receiver)) = (UnixListener::from_std(listener)?, mpsc::channel(1));
    tokio::spawn(async move {
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => drop(tokio::spawn(hear(Caller(stream), sender.clone()))),
                    Err(_) => sleep(PAUSE_AFTER_ERROR).await,
                },
                () = sender.closed() => return,
            }
        }
    });
    Ok(receiver)
}

/// Answers them all with `reason`, until the task is dropped.
pub(crate) fn refuse_all(listener: net::UnixListener, reason: String) -> io::Result<JoinSet<()>> {
    let mut questions = questions(listener)?;
    Ok(JoinSet::from_iter([async move {
        while let Some((_, caller)) = questions.recv().await {
            caller.answer(Answer::Refused(reason.clone())).await;
        }
    }]))
}

async fn hear(mut caller: Caller, questions: mpsc::Sender<(Question, Caller)>) {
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

impl Caller {
    pub(crate) async fn answer(mut self, answer: Answer) {
        let _ = timeout(QUESTION_DEADLINE, self.0.write_all(&to_line(&answer))).await;
    }
}

fn to_line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}
