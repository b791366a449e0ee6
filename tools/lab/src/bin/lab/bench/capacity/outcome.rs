//! What one run of the cluster has found, and the file that keeps such outcomes for `--resume`.

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Case;
use super::setup::Setup;

/// All the options on which an outcome depends.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Conditions {
    pub(super) case: Case,
    pub(super) setup: Setup,
    pub(super) guest_mib: u64,
    pub(super) stall: f64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Outcome {
    pub(super) conditions: Conditions,
    /// The RAM that each guest's kernel has.
    pub(super) ram_mib: u64,
    pub(super) application_mib: f64,
}

/// Returns the outcome that the file `path` has for `conditions`. If it has none, calls `measure`
/// and appends its outcome to the file, as a line of JSON.
pub(super) fn resume(
    path: &Path,
    conditions: Conditions,
    measure: impl FnOnce() -> Result<Outcome>,
) -> Result<Outcome> {
    let file = File::options().read(true).append(true).create(true).open(path);
    let file = file.with_context(|| format!("cannot open {path:?}"))?;
    for kept in serde_json::Deserializer::from_reader(BufReader::new(&file)).into_iter() {
        let kept: Outcome =
            kept.with_context(|| format!("cannot understand {path:?}. Remove it"))?;
        if kept.conditions == conditions {
            eprintln!("It is not run again, since {path:?} has its outcome.");
            return Ok(kept);
        }
    }
    let outcome = measure()?;
    (&file).write_all((serde_json::to_string(&outcome)? + "\n").as_bytes())?;
    Ok(outcome)
}
