//! `swapmeet doctor`: checks this host, its donors and their volumes, and says how to fix what it
//! finds.

mod donors;
mod host;
mod offload;
mod rotation;

use std::fmt::{self, Display};

use anyhow::ensure;
use swapmeet_cli::PoolFlags;
use swapmeet_daemon::{RunDir, on_control_thread};
use swapmeet_offload::CgroupName;
use swapmeet_volume::State;

use crate::health::{self, VolumeProblem};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    pool: PoolFlags,
    #[command(flatten)]
    run_dir: RunDir,
    /// Check that these units or cgroups can be offloaded [default: those under [offload]]
    #[arg(long, value_name = "CGROUP,…", value_delimiter = ',')]
    cgroups: Vec<CgroupName>,
    /// Only here so that the configuration's value is checked
    #[arg(long, hide = true, value_parser = super::offload::parse_percent)]
    stall: Option<f64>,
}

/// The result of one check, which is printed as one line and perhaps a fix.
struct Finding {
    subject: String,
    text: String,
    verdict: Verdict,
}

/// How bad a finding is. A warning or a problem holds the shell command that fixes it.
enum Verdict {
    Fine,
    /// Something limits what this host can do, or how well. `doctor` still succeeds.
    Warning(String),
    /// The pool is not safe, or cannot be used. `doctor` fails.
    Problem(String),
}

pub(crate) fn run(Args { pool, run_dir, cgroups, .. }: &Args) -> anyhow::Result<()> {
    let mut findings = host::check_all(&pool.key_file);
    findings.extend(offload::check_all(cgroups, run_dir));
    on_control_thread(async {
        findings.extend(host::check_region_limits());
        findings.extend(donors::check_all(pool).await);
        Ok(())
    })?;
    let (problems, cannot_grow) = health::ask_daemons(run_dir);
    findings.extend(problems.into_iter().map(|it| Finding::of_volume(it, "sudo swapmeet status")));
    findings.extend(cannot_grow.iter().map(|name| {
        let text = format!("the pool has no room for {name} to grow, so its writes may fail");
        Finding::warning("a volume", text, "sudo swapmeet lend DONOR SIZE")
    }));
    swapmeet_cli::print(&Vec::from_iter(findings.iter().map(Finding::to_string)).join("\n"))?;
    let problems = findings.iter().filter(|it| matches!(it.verdict, Verdict::Problem(_)));
    let mut problems = Vec::from_iter(problems.map(|it| &*it.subject));
    problems.dedup();
    ensure!(problems.is_empty(), "there is a problem with {}. See above", problems.join(", "));
    Ok(())
}

impl Finding {
    /// The finding for an unhealthy volume. A degraded volume is only a warning, because it still
    /// serves all its I/O.
    fn of_volume(VolumeProblem { state, text }: VolumeProblem, fix: &str) -> Self {
        match state {
            State::Waiting | State::Failed => Self::problem("a volume", text, fix),
            State::Healthy | State::Degraded => Self::warning("a volume", text, fix),
        }
    }
    fn fine(subject: impl Display, text: impl Display) -> Self {
        Self { subject: subject.to_string(), text: text.to_string(), verdict: Verdict::Fine }
    }

    fn warning(subject: impl Display, text: impl Display, fix: impl Display) -> Self {
        Self { verdict: Verdict::Warning(fix.to_string()), ..Self::fine(subject, text) }
    }

    fn problem(subject: impl Display, text: impl Display, fix: impl Display) -> Self {
        Self { verdict: Verdict::Problem(fix.to_string()), ..Self::fine(subject, text) }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verdict, fix) = match &self.verdict {
            Verdict::Fine => ("ok", None),
            Verdict::Warning(fix) => ("warning", Some(fix)),
            Verdict::Problem(fix) => ("PROBLEM", Some(fix)),
        };
        let plain = |text: &str| text.replace(char::is_control, " ");
        write!(f, "{verdict:<8} {}: {}", self.subject, plain(&self.text))?;
        fix.map_or(Ok(()), |fix| write!(f, "\n{:<8} $ {}", "", plain(fix)))
    }
}

/// Quotes `text` so that a shell takes it as one word.
fn quoted(text: impl Display) -> String {
    shlex::try_quote(&text.to_string()).map(String::from).unwrap_or_default()
}
