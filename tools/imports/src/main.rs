//! Checks the direction of imports in the workspace that contains the current directory.
//!
//! The rules, of which `crates.rs` checks the first two and `modules.rs` the third:
//!
//! 1. Crates do not depend on each other in a cycle.
//! 2. No layout and no front end depends on a layout, so that each can be read and changed alone.
//! 3. Sibling modules do not import each other in a cycle, so that there is an order to read them.

#![forbid(unsafe_code)]

mod crates;
mod graph;
mod modules;
mod parse;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use cargo_metadata::MetadataCommand;

fn main() -> Result<ExitCode> {
    let violations = check(Path::new("."))?;
    violations.iter().for_each(|violation| eprintln!("error: {violation}"));
    Ok(if violations.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns a message for each violation in the workspace that contains `directory`.
fn check(directory: &Path) -> Result<Vec<String>> {
    let workspace = MetadataCommand::new().current_dir(directory).no_deps().exec()?;
    let mut violations = crates::check(&workspace);
    for target in workspace.packages.iter().flat_map(|package| &package.targets) {
        let root = &target.src_path;
        let name = root.strip_prefix(&workspace.workspace_root).unwrap_or(root);
        let cycles = modules::cycles(&parse::module_tree(root.as_std_path())?);
        violations.extend(cycles.iter().map(|cycle| format!("module cycle in {name}: {cycle}")));
    }
    Ok(violations)
}
