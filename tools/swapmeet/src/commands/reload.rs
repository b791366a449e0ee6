//! `swapmeet reload`: has this host's daemons move to the installed program.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use swapmeet_daemon::RunDir;
use swapmeet_daemon::socket::{self, Answer, Question};
use swapmeet_protocol::{FIRST_RELEASE, Name, State};

use super::status;

/// Longer than all the deadlines that a daemon has for the steps of a reload.
const DEADLINE: Duration = Duration::from_secs(300);
/// How long the command waits for a new worker to have all its donors.
const CONNECTING_GRACE: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The volume [default: every one that this host serves, one after another]
    name: Option<Name>,

    #[command(flatten)]
    run_dir: RunDir,
}

pub(crate) fn run(Args { name, run_dir }: &Args) -> anyhow::Result<()> {
    if let Some(name) = name {
        return swapmeet_cli::print(&reload(run_dir, name)?);
    }
    let unreadable = || format!("use sudo, because {:?} cannot be read", run_dir.path());
    let names = run_dir.names().with_context(unreadable)?;
    if names.is_empty() {
        return swapmeet_cli::print(&status::none_served(run_dir));
    }
    let mut failures = Vec::new();
    for name in names {
        match reload(run_dir, &name) {
            Ok(done) => swapmeet_cli::print(&done)?,
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    ensure!(failures.is_empty(), failures.join(". Also, "));
    Ok(())
}

/// Reloads the daemon that serves `name`, and returns the line to print.
fn reload(run_dir: &RunDir, name: &Name) -> anyhow::Result<String> {
    let report = socket::report(run_dir, name, socket::STATUS_DEADLINE)?;
    let before = report.ok_or_else(|| socket::not_served(run_dir, name))?;
    let old = before.version;
    ensure!(
        old.as_str() != FIRST_RELEASE,
        "{name} is served by release {old}, which cannot reload. Restart its unit once"
    );
    let start = Instant::now();
    let on_silence = || {
        ensure!(start.elapsed() < DEADLINE, "the daemon of {name} does not answer. See its log");
        Ok(())
    };
    match socket::ask(run_dir, name, Question::Reload, on_silence)? {
        Some(Answer::Reloaded { program, version }) => {
            wait_for_state(run_dir, name, before.status.state);
            Ok(format!("{name} has moved from {old} to {version}, in {program}."))
        }
        _ => bail!("the daemon of {name} has ended during the reload. See its log"),
    }
}

/// Waits briefly until `name` is healthy, or in its `old` state, so that a health check right after
/// a reload does not see a worker that is still connecting.
fn wait_for_state(run_dir: &RunDir, name: &Name, old: State) {
    let start = Instant::now();
    while start.elapsed() < CONNECTING_GRACE
        && let Ok(Some(report)) = socket::report(run_dir, name, socket::STATUS_DEADLINE)
        && ![State::Healthy, old].contains(&report.status.state)
    {
        std::thread::sleep(POLL_INTERVAL);
    }
}
