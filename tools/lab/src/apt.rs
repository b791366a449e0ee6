//! Finds and downloads packages for the guests. It changes none of the host's sources or packages.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::tool::{output_of, text_of};

/// The Debian suite that has the newest kernels, and many earlier ones.
const BACKPORTS: &str = "trixie-backports";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The name prefixes of the packages that make up a kernel. They exclude the firmware and boot
/// tools that a kernel package also depends on.
const PACKAGE_PREFIXES: [&str; 4] =
    ["linux-image-", "linux-base-", "linux-binary-", "linux-modules-"];

/// One set of apt's sources.
#[derive(Default)]
pub(crate) struct Apt {
    /// The `-o` options that select these sources. Empty for the host's own sources.
    options: Vec<String>,
}

/// Downloads Debian 11's build of `package` into the temporary directory, and returns its path.
pub fn debian_11_package(package: &str) -> Result<PathBuf> {
    let directory = std::env::temp_dir().join(format!("swapmeet-debian-11-{package}"));
    let apt =
        Apt::of_suite("bullseye", &directory)?.context("this host uses no mirror of Debian")?;
    apt.download(&[package.to_owned()], &directory)?;
    let mut files = fs::read_dir(&directory)?.flatten().map(|it| it.path());
    files.find(|it| it.extension() == Some("deb".as_ref())).context("apt has downloaded nothing")
}

impl Apt {
    /// Debian's backports, from the mirror that the host uses, with their lists in `state`.
    /// `None` if the host uses no mirror of Debian.
    pub(crate) fn backports(state: &Path) -> Result<Option<Self>> {
        Self::of_suite(BACKPORTS, state)
    }

    fn of_suite(suite: &str, state: &Path) -> Result<Option<Self>> {
        let query = ["indextargets", "--format", "$(REPO_URI)", "Label: Debian"];
        let mirrors = text_of(Command::new("apt-get").args(query))?;
        let Some(mirror) = mirrors.lines().next() else { return Ok(None) };
        fs::create_dir_all(state.join("lists/partial"))?;
        let source = format!("deb [signed-by={KEYRING} target=Packages] {mirror} {suite} main");
        fs::write(state.join("sources.list"), source + "\n")?;
        let apt = Self {
            options: vec![
                format!("Dir::Etc::sourcelist={}", state.join("sources.list").display()),
                format!("Dir::State::lists={}", state.join("lists").display()),
                "Dir::Etc::sourceparts=-".to_owned(),
                "Dir::Cache::pkgcache=".to_owned(),
                "Dir::Cache::srcpkgcache=".to_owned(),
                "Dir::State::status=/dev/null".to_owned(),
            ],
        };
        // A failed update must be an error, or else an older kernel would pass for the newest.
        output_of(apt.command("apt-get").args(["update", "--error-on=any"])).with_context(
            || format!("cannot list {suite}; it needs the network and debian-archive-keyring"),
        )?;
        Ok(Some(apt))
    }

    /// The names of the packages that start with `prefix`.
    pub(crate) fn names(&self, prefix: &str) -> Result<Vec<String>> {
        let names = text_of(self.command("apt-cache").args(["pkgnames", prefix]))?;
        Ok(names.lines().map(str::to_owned).collect())
    }

    /// The kernel packages that `package` depends on at any depth; none if apt does not know it.
    pub(crate) fn kernel_dependencies(&self, package: &str) -> Result<Vec<String>> {
        let relations = (self.command("apt-cache").args(["depends", "--important", package]))
            .env("LC_ALL", "C")
            .output()
            .context("the lab gets its kernel from apt, so it needs Debian or Ubuntu")?;
        let mut packages = Vec::new();
        for relation in String::from_utf8(relations.stdout)?.lines() {
            if let Some(needed) = relation.trim().strip_prefix("Depends: ")
                && PACKAGE_PREFIXES.iter().any(|prefix| needed.starts_with(prefix))
            {
                packages.push(needed.to_owned());
                packages.extend(self.kernel_dependencies(needed)?);
            }
        }
        packages.sort();
        packages.dedup();
        Ok(packages)
    }

    /// Downloads `packages` into the empty directory `scratch`, and unpacks them all under `root`.
    pub(crate) fn unpack(&self, packages: &[String], scratch: &Path, root: &Path) -> Result<()> {
        self.download(packages, scratch)?;
        for archive in fs::read_dir(scratch)?.collect::<Result<Vec<_>, _>>()? {
            output_of(Command::new("dpkg-deb").arg("--extract").arg(archive.path()).arg(root))?;
        }
        Ok(())
    }

    fn download(&self, packages: &[String], directory: &Path) -> Result<()> {
        output_of(self.command("apt-get").arg("download").args(packages).current_dir(directory))
            .context("cannot download a package; `sudo apt-get update` may help")
            .map(drop)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.args(self.options.iter().flat_map(|option| ["-o", option]));
        command
    }
}
