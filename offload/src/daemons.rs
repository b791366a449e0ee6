//! Finds swapmeet's own daemons among this host's processes.
//!
//! They are told by their names, since a memserver or an NBD export may run without being locked in
//! RAM.

use std::fs;

/// The subcommands of `swapmeet` that keep running. A worker has the same arguments as its parent.
const DAEMONS: [&str; 5] = ["attach", "cache", "offload", "scratch", "swap"];

/// The first of `pids` that is one of swapmeet's daemons.
pub(crate) fn find(pids: &[u32]) -> Option<u32> {
    let is_daemon = |&pid: &u32| {
        let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        // After an upgrade, a running daemon's program is listed as deleted.
        match name.trim_end_matches(" (deleted)") {
            "swapmeet" => runs_a_daemon(&read(pid, "cmdline")),
            _ => is_memserver(pid) || pid == std::process::id(),
        }
    };
    pids.iter().copied().find(is_daemon)
}

/// True if a memserver runs on this host.
pub(crate) fn is_donor() -> bool {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).any(is_memserver)
}

fn is_memserver(pid: u32) -> bool {
    read(pid, "comm") == "memserver\n"
}

/// True if the `swapmeet` with this command line is a daemon. Only `--config` can come before the
/// subcommand.
fn runs_a_daemon(command_line: &str) -> bool {
    let words = Vec::from_iter(command_line.split('\0'));
    let subcommand = words.windows(2).find(|it| it[0] != "--config" && !it[1].starts_with('-'));
    subcommand.is_some_and(|it| DAEMONS.contains(&it[1]))
}

/// A file of the process `pid`, which is empty if that has ended.
fn read(pid: u32, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_about_a_daemon_is_no_daemon() {
        let is_daemon = |words: &str| runs_a_daemon(&words.replace(' ', "\0"));
        assert!(
            ["x swap --size 1G", "x --config a attach db", "x --config=a cache c"].map(is_daemon)
                == [true; 3]
        );
        assert!(["x status swap", "x --config swap top", "x"].map(is_daemon) == [false; 3]);
    }
}
