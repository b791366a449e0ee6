//! A pool of real processes on this host's loopback. It needs no guests and no privilege.

mod checked;
mod daemon;
mod nbd;
mod soak;

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
pub use checked::{Checked, Content};
pub use daemon::Daemon;
pub use nbd::{Nbd, Refused};
pub use soak::{Layout, Load, soak};
use tempfile::TempDir;

use crate::tool::{output_of, text_of};
use crate::{PoolDonor, PoolStatus, Status, wait_until};

/// Memservers that share a key, and the way to run `swapmeet` against them.
pub struct LocalPool {
    /// The memservers, in the order in which they were started.
    pub donors: Vec<Daemon>,
    /// The `--join` value that commands are given. Initially it is the first donor's address.
    pub join: String,
    /// The `--run-dir` that commands are given, relative to the pool's temporary directory.
    pub run_dir: &'static str,
    /// The key file that commands are given, relative to the pool's temporary directory.
    pub key_file: String,
    /// The host name that commands run under, if it is not this host's.
    pub host: Option<&'static str>,
    /// The directory from which `memserver` and `swapmeet` are started. A test may change it.
    pub programs: PathBuf,
    /// A shell that leads the process group of everything that the pool starts. When its standard
    /// input closes, it removes the pool's directory and kills the group.
    reaper: Child,
    directory: TempDir,
}

impl LocalPool {
    /// Starts one donor for each entry of `lend_mib`, from the binaries in `programs`. The donors
    /// are named `a`, `b` and so on, and each is in a zone of its own.
    pub fn start(programs: &Path, lend_mib: &[u64]) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("swapmeet-").tempdir()?;
        let (donors, programs) = (Vec::new(), programs.to_owned());
        // The reaper's input closes when this process ends, so it cleans up even after a SIGKILL.
        let mut reaper = Command::new("sh");
        reaper.args(["-c", r#"read -r _; rm -rf "$0"; kill -KILL 0"#]).arg(directory.path());
        let reaper = reaper.stdin(Stdio::piped()).process_group(0).spawn()?;
        let (join, key_file) = (String::new(), "key".to_owned());
        let mut pool = Self {
            donors,
            join,
            run_dir: "run",
            key_file,
            host: None,
            programs,
            reaper,
            directory,
        };
        output_of(pool.swapmeet("keygen").arg(pool.path("key")))?;
        let names = ('a'..='z').map(String::from).chain((27..).map(|number| number.to_string()));
        for (name, lend_mib) in names.zip(lend_mib) {
            pool.add_donor(&name, &format!("--lend {lend_mib}M --listen 127.0.0.1:0"))?;
            pool.join = pool.donors[0].line.clone();
        }
        Ok(pool)
    }

    /// Waits until all the donors answer one survey, and returns that survey. A packed volume that
    /// started sooner would begin with narrower stripes.
    pub fn wait_for_donors(&self) -> Result<PoolStatus> {
        let (is_up, mut whole) = (|donor: &&PoolDonor| donor.state == "up", None);
        wait_until("all the donors answer", || {
            let survey = self.survey()?;
            whole =
                (survey.donors.iter().filter(is_up).count() >= self.donors.len()).then_some(survey);
            Ok(whole.is_some())
        })?;
        whole.context("there is no survey")
    }

    /// Starts a memserver, and waits for its address.
    pub fn add_donor(&mut self, name: &str, options: &str) -> Result<()> {
        self.donors.push(Daemon::start(self.memserver(name, options))?);
        Ok(())
    }

    /// Kills a memserver if it still runs, and starts another at its address.
    pub fn restart_donor(&mut self, donor: usize, name: &str, options: &str) -> Result<()> {
        self.donors[donor].kill();
        let options = format!("{options} --listen {}", self.donors[donor].line);
        self.donors[donor] = Daemon::start(self.memserver(name, &options))?;
        Ok(())
    }

    /// The command line of a memserver in a zone of its own.
    pub fn memserver(&self, name: &str, options: &str) -> Command {
        self.command("memserver", &format!("--name {name} --zone {name} {options}"))
    }

    /// The path of `name` in the pool's temporary directory, which is removed with the pool.
    pub fn path(&self, name: impl AsRef<OsStr>) -> PathBuf {
        self.directory.path().join(name.as_ref())
    }

    /// The command line `swapmeet WORDS`.
    pub fn swapmeet(&self, words: &str) -> Command {
        self.command("swapmeet", words)
    }

    /// Runs `swapmeet WORDS`, which must succeed, and returns its standard output.
    pub fn run(&self, words: &str) -> Result<String> {
        text_of(&mut self.swapmeet(words))
    }

    /// Serves a volume on the socket `NAME.nbd`, and waits for its URI.
    pub fn attach(&self, name: &str, options: &str) -> Result<Daemon> {
        Daemon::start(self.swapmeet(&format!("attach {name} --nbd {name}.nbd {options}")))
    }

    /// Makes a scratch volume, serves it on the socket `NAME.nbd`, and waits for its URI.
    pub fn scratch(&self, name: &str, options: &str) -> Result<Daemon> {
        Daemon::start(self.swapmeet(&format!("scratch {name} --nbd {name}.nbd {options}")))
    }

    /// Caches the file `NAME.origin` on the socket `NAME.nbd`, and waits for its URI.
    pub fn cache(&self, name: &str, options: &str) -> Result<Daemon> {
        let words = format!("cache {name} --origin {name}.origin --nbd {name}.nbd {options}");
        Daemon::start(self.swapmeet(&words))
    }

    /// Creates `NAME.origin` as a sparse file of `bytes` zeros.
    pub fn make_origin(&self, name: &str, bytes: u64) -> Result<File> {
        let file = File::create_new(self.path(format!("{name}.origin")))?;
        file.set_len(bytes)?;
        Ok(file)
    }

    /// Connects to a volume that is being served.
    pub fn connect(&self, name: &str) -> Result<Nbd> {
        Nbd::connect(&self.path(format!("{name}.nbd")))
    }

    /// Runs `swapmeet status NAME`, and parses its output.
    pub fn status(&self, name: &str) -> Result<Status> {
        let json = self.run(&format!("status {name} --json"))?;
        serde_json::from_str(&json).with_context(|| format!("cannot read the status {json}"))
    }

    /// Waits until a volume has compared all its copies, and returns its status then.
    pub fn wait_for_resync(&self, name: &str) -> Result<Status> {
        wait_until("the copies have been compared", || Ok(self.status(name)?.resync_bytes == 0))?;
        self.status(name)
    }

    /// Runs a shell script that must succeed, and returns its standard output. It runs in the
    /// pool's directory, and its `swapmeet` uses the pool.
    pub fn script(&self, script: &str) -> Result<String> {
        let mut shell = self.with_pool(self.tool("bash -eo pipefail -c"));
        let script = format!("swapmeet() {{ \"$0\" \"$@\"; }}\n{script}");
        text_of(shell.arg(script).arg(self.programs.join("swapmeet")))
    }

    /// Runs `swapmeet pool`, and parses its output.
    pub fn survey(&self) -> Result<PoolStatus> {
        let json = self.run("pool --json")?;
        serde_json::from_str(&json).with_context(|| format!("cannot read the pool {json}"))
    }

    /// A command line that runs in the pool's directory, with no capabilities and a small memlock
    /// limit, and ends with the pool.
    pub fn tool(&self, words: &str) -> Command {
        let mut command = Command::new("prlimit");
        command.arg("--memlock=65536").process_group(self.reaper.id().cast_signed());
        if let Some(host) = self.host {
            let script = r#"hostname "$0" && exec "$@""#;
            command.args(["unshare", "--map-root-user", "--uts", "sh", "-c", script, host]);
        }
        command.arg("setpriv");
        if rustix::process::geteuid().is_root() {
            command.args(["--bounding-set=-all", "--inh-caps=-all"]);
        }
        command.args(words.split_whitespace()).current_dir(&self.directory);
        command
    }

    fn command(&self, program: &str, words: &str) -> Command {
        let mut command = self.tool("");
        command.arg(self.programs.join(program)).args(words.split_whitespace());
        self.with_pool(command)
    }

    fn with_pool(&self, mut command: Command) -> Command {
        command.env_remove("SWAPMEET_JOIN").env("SWAPMEET_CONFIG", "/dev/null");
        command
            .env("SWAPMEET_KEY_FILE", self.path(&self.key_file))
            .env("SWAPMEET_RUN_DIR", self.run_dir);
        command.envs((!self.join.is_empty()).then_some(("SWAPMEET_JOIN", &self.join)));
        command
    }
}

impl Drop for LocalPool {
    fn drop(&mut self) {
        self.donors.clear();
        let _closes_its_input = self.reaper.wait();
    }
}
