//! Finds the cgroup that a systemd unit's name or a path stands for.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, bail, ensure};

/// Where the cgroups are mounted.
pub(crate) const ROOT: &str = "/sys/fs/cgroup";

/// A systemd unit's name, or a path below the cgroup root, as the user has given it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CgroupName(String);

/// Text that can name no cgroup.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadName {
    /// The text names the root.
    #[error(
        "the root cgroup holds swapmeet's own daemons. Name a unit, as in redis.service, or a \
         cgroup below the root"
    )]
    Root,
    /// The text is empty, or has `..` or a control character.
    #[error("name a unit, as in redis.service, or a path below {ROOT}, as in machine.slice/db")]
    Malformed,
}

/// A unit that exists but has no cgroup now, because it is stopped or restarting.
#[derive(Debug, thiserror::Error)]
#[error("it is not running")]
pub struct NotRunning;

impl FromStr for CgroupName {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        let name = Self(text.trim().to_owned());
        let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if name.0.is_empty()
            || name.0.contains(char::is_control)
            || !name.below_root().components().all(is_plain)
        {
            return Err(BadName::Malformed);
        }
        name.below_root().file_name().is_some().then_some(name).ok_or(BadName::Root)
    }
}

impl CgroupName {
    /// The cgroup's directory. Fails with [`NotRunning`] for a unit that has none now.
    pub(crate) fn resolve(&self) -> anyhow::Result<PathBuf> {
        let dir = Path::new(ROOT).join(self.below_root());
        if dir.is_dir() {
            return Ok(dir);
        }
        let advice = "`systemd-cgls` lists the units and their cgroups";
        let has_systemd = Path::new("/run/systemd/system").exists();
        ensure!(
            has_systemd && !self.0.contains('/'),
            "there is no cgroup {dir:?}. Check the name: /proc/PID/cgroup has a process's own"
        );
        let mut systemctl = Command::new("systemctl");
        systemctl.args(["show", "--property=LoadState,ControlGroup", "--", &self.0]);
        let output = systemctl.stdin(Stdio::null()).output().context("cannot run systemctl")?;
        let [shown, complaint] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        ensure!(output.status.success(), "systemctl says: {}. {advice}", complaint.trim());
        let value = |key| Vec::from_iter(shown.lines().filter_map(|it| it.strip_prefix(key)));
        match (&value("LoadState=")[..], &value("ControlGroup=")[..]) {
            (["not-found"] | [], _) => bail!("there is no such unit or cgroup. {advice}"),
            (_, [""]) => bail!(NotRunning),
            (_, [path]) => Ok(Path::new(ROOT).join(path.trim_start_matches('/'))),
            (_, []) => bail!("that kind of unit has no cgroup. Name a service, scope or slice"),
            _ => bail!("that matches several units. Name each, or the slice that holds them"),
        }
    }

    fn below_root(&self) -> &Path {
        let path = Path::new(&self.0);
        path.strip_prefix(ROOT).or_else(|_| path.strip_prefix("/")).unwrap_or(path)
    }
}

impl fmt::Display for CgroupName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_may_be_spelled_in_any_usual_way_but_must_stay_below_the_root() {
        let parse = |text: &str| text.parse().map(|it: CgroupName| it.below_root().to_owned());
        for text in ["a/b", " /a/b ", "a/b/", "//a//b", "/sys/fs/cgroup/a/b"] {
            assert_eq!(parse(text), Ok("a/b".into()), "{text:?}");
        }
        for text in ["/", ".", "/sys/fs/cgroup/"] {
            assert_eq!(parse(text), Err(BadName::Root), "{text:?}");
        }
        for text in ["", " ", "..", "a/../..", "/sys/fs/cgroup/../x", "a\nb"] {
            assert_eq!(parse(text), Err(BadName::Malformed), "{text:?}");
        }
    }
}
