//! One run of the lab: boots the guests, judges their consoles, and keeps the evidence of a failure.

use std::fs::{self, Permissions};
use std::iter;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::guest::Guest;
use crate::kernel::{Kernel, KernelVersion};
use crate::qemu::{INITRAMFS, Machine};
use crate::{initramfs, switch};

const PROGRAMS: [&str; 3] = ["lab-guest", "memserver", "swapmeet"];
const BORROWER_NUMBER: u8 = 100;
const REPORT_LINES_PER_LOG: usize = 25;

/// The guests to boot.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// The borrower's RAM.
    pub borrower_mib: u64,
    /// The borrower's CPUs. A donor has one.
    pub borrower_cpus: u8,
    /// Gives each CPU a host thread. That is faster, but now and then QEMU 7.2 panics the guest.
    pub parallel_cpus: bool,
    /// How many donors there are.
    pub donors: u8,
    /// Each donor's RAM.
    pub donor_mib: u64,
    /// Has each guest run systemd, and keep its changes to the files on a disk of its own.
    pub has_systemd: bool,
    /// Every guest's kernel.
    pub kernel: KernelVersion,
}

impl Plan {
    /// A small borrower, and donors that can each lend twice its RAM.
    pub const fn with_donors(donors: u8) -> Self {
        Self {
            borrower_mib: 208,
            borrower_cpus: 2,
            parallel_cpus: false,
            donors,
            donor_mib: 640,
            has_systemd: false,
            kernel: KernelVersion::Default,
        }
    }

    fn machines(&self) -> Vec<Machine> {
        let borrower = Machine {
            name: "borrower".to_owned(),
            number: BORROWER_NUMBER,
            memory_mib: self.borrower_mib,
            cpus: self.borrower_cpus,
            parallel_cpus: self.parallel_cpus,
            has_disk: self.has_systemd,
        };
        let donors = (1..=self.donors).map(|number| Machine {
            name: format!("donor{number}"),
            number,
            memory_mib: self.donor_mib,
            cpus: 1,
            parallel_cpus: self.parallel_cpus,
            has_disk: self.has_systemd,
        });
        iter::once(borrower).chain(donors).collect()
    }
}

/// A borrower and its donors, booted and on one network.
pub struct Lab {
    guests: Vec<Guest>,
    directory: PathBuf,
    passed: bool,
}

impl Lab {
    /// Boots the guests with the binaries in `programs`, runs `scenario`, and ends them.
    ///
    /// Trouble on any console fails the run, whatever the scenario made of it.
    pub fn run<T>(
        plan: Plan,
        programs: &Path,
        scenario: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let kernel = Kernel::obtain(plan.kernel)?;
        let directory = tempfile::Builder::new().prefix("swapmeet-lab-").tempdir()?.keep();
        let mut lab = Self { guests: Vec::new(), directory, passed: false };
        let outcome = lab.boot(plan, &kernel, programs).and_then(|()| scenario(&lab));
        let outcome = match (outcome, lab.check_consoles()) {
            (Err(error), Err(trouble)) => Err(error.context(trouble)),
            (outcome, consoles) => consoles.and(outcome),
        };
        lab.passed = outcome.is_ok();
        outcome
    }

    /// The guest that uses lent RAM.
    pub fn borrower(&self) -> &Guest {
        &self.guests[0]
    }

    /// The guests that lend.
    pub fn donors(&self) -> &[Guest] {
        &self.guests[1..]
    }

    /// The run's own directory. The guests see it, read-only, under the same path.
    pub(crate) fn directory(&self) -> &Path {
        &self.directory
    }

    fn boot(&mut self, plan: Plan, kernel: &Kernel, programs: &Path) -> Result<()> {
        self.copy_programs(programs)?;
        fs::write(
            self.directory.join(INITRAMFS),
            initramfs::build(kernel, &self.directory, plan.has_systemd)?,
        )?;

        let machines = plan.machines();
        let links = switch::new(&machines.iter().map(Machine::mac).collect::<Vec<_>>());
        for (machine, link) in machines.into_iter().zip(links) {
            self.guests.push(Guest::boot(machine, &kernel.image(), &self.directory, link)?);
        }
        for guest in &self.guests {
            guest.run("true").with_context(|| format!("{} did not boot", guest.name()))?;
        }
        Ok(())
    }

    /// Guests page their programs in from the host, so a rebuild must not touch what they run.
    fn copy_programs(&self, programs: &Path) -> Result<()> {
        let bin = self.directory.join("bin");
        fs::create_dir(&bin)?;
        for name in PROGRAMS {
            fs::copy(programs.join(name), bin.join(name)).with_context(|| {
                let place = programs.display();
                format!("cannot copy {name} from {place}; run `cargo build --release --workspace`")
            })?;
        }
        // A scenario may run them as an ordinary user.
        for path in PROGRAMS.map(|name| bin.join(name)).iter().chain([&bin, &self.directory]) {
            fs::set_permissions(path, Permissions::from_mode(0o755))?;
        }
        Ok(())
    }

    fn check_consoles(&self) -> Result<()> {
        for guest in &self.guests {
            if let Some(trouble) = guest.trouble()? {
                bail!("the kernel of {} is in trouble: {trouble}", guest.name());
            }
        }
        Ok(())
    }

    fn report(&self) -> Result<()> {
        let mut logs: Vec<_> = fs::read_dir(&self.directory)?
            .filter_map(|entry| Some(entry.ok()?.path()))
            .filter(|path| path.extension().is_some_and(|extension| extension == "log"))
            .collect();
        logs.sort();
        for log in logs {
            let text = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
            let lines: Vec<_> = text.lines().collect();
            if let Some(tail) = lines.rchunks(REPORT_LINES_PER_LOG).next() {
                eprintln!("\n==> {} <==\n{}", log.display(), tail.join("\n"));
            }
        }
        eprintln!("\nThe run failed. Its logs are kept in {}", self.directory.display());
        Ok(())
    }
}

/// The report is made here so that a scenario which panics gets one too.
impl Drop for Lab {
    fn drop(&mut self) {
        self.guests.clear();
        let tidied = if self.passed {
            fs::remove_dir_all(&self.directory).map_err(Into::into)
        } else {
            self.report()
        };
        if let Err(error) = tidied {
            eprintln!("cannot tidy up {}: {error}", self.directory.display());
        }
    }
}
