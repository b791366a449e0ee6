//! Runs programs on the host, as opposed to in a guest.

use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Runs `command` to its end, and returns its standard output. If it fails, the error includes its
/// standard error.
pub(crate) fn output_of(command: &mut Command) -> Result<Vec<u8>> {
    // Debian keeps kmod's tools off an ordinary user's path.
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    let program = command.get_program().display().to_string();
    let output = command.env("PATH", path).env("LC_ALL", "C").output().with_context(|| {
        format!("cannot run {program}; tools/test and tools/demo install what the lab needs")
    })?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} failed: {}", stderr.trim());
    Ok(output.stdout)
}

/// Runs `command`, which must succeed, and returns its standard output as text.
pub fn text_of(command: &mut Command) -> Result<String> {
    Ok(String::from_utf8(output_of(command)?)?)
}
