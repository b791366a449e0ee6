//! One run of the lab: boots the guests, runs a scenario, checks the guests' consoles for kernel
//! failures, and keeps the logs if the run fails.

use std::fs::{self, Permissions};
use std::iter;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::fabric::Fabric;
use crate::guest::Guest;
use crate::kernel::{Kernel, KernelVersion};
use crate::qemu::{INITRAMFS, Machine};
use crate::{initramfs, switch};

const PROGRAMS: [&str; 3] = ["lab-guest", "memserver", "swapmeet"];
/// The last part of the borrower's addresses. Donors are numbered from 1.
const BORROWER_NUMBER: u8 = 100;
const REPORT_LINES_PER_LOG: usize = 25;

/// The guests to boot.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// The borrower's RAM.
    pub borrower_mib: u64,
    /// The borrower's CPUs. A donor has one.
    pub borrower_cpus: u8,
    /// Gives each guest CPU its own host thread. That is faster, but under QEMU 7.2 it now and then
    /// panics the guest.
    pub parallel_cpus: bool,
    /// How many donors there are.
    pub donors: u8,
    /// Each donor's RAM.
    pub donor_mib: u64,
    /// How many NUMA nodes each donor's kernel divides its RAM into.
    pub donor_nodes: u8,
    /// Makes each guest run systemd, and keep its changes to the host's files on a disk of its own.
    pub has_systemd: bool,
    /// Lets the run pass although a guest's kernel has killed a process for lack of memory.
    pub allows_oom_kills: bool,
    /// Every guest's kernel.
    pub kernel: KernelVersion,
    /// Every guest's RDMA. `None` means Soft-RoCE, unless `SWAPMEET_LAB_FABRIC` is `iwarp`.
    pub fabric: Option<Fabric>,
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
            donor_nodes: 1,
            has_systemd: false,
            allows_oom_kills: false,
            kernel: KernelVersion::Default,
            fabric: None,
        }
    }

    fn machines(&self) -> Vec<Machine> {
        let borrower = Machine {
            name: "borrower".to_owned(),
            number: BORROWER_NUMBER,
            memory_mib: self.borrower_mib,
            nodes: 1,
            cpus: self.borrower_cpus,
            parallel_cpus: self.parallel_cpus,
            has_disk: self.has_systemd,
        };
        let donors = (1..=self.donors).map(|number| Machine {
            name: format!("donor{number}"),
            number,
            memory_mib: self.donor_mib,
            nodes: self.donor_nodes,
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
    fabric: Fabric,
    directory: PathBuf,
    passed: bool,
}

impl Lab {
    /// Boots the guests with the binaries in `programs`, runs `scenario`, and ends them.
    ///
    /// A kernel crash, lockup or OOM kill on any guest's console fails the run, even if the
    /// scenario succeeded.
    pub fn run<T>(
        plan: Plan,
        programs: &Path,
        scenario: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let kernel = Kernel::obtain(plan.kernel)?;
        let fabric = plan.fabric.map_or_else(Fabric::from_environment, Ok)?;
        if fabric == Fabric::Iwarp {
            kernel.add_siw()?;
        }
        let directory = tempfile::Builder::new().prefix("swapmeet-lab-").tempdir()?.keep();
        let mut lab = Self { guests: Vec::new(), fabric, directory, passed: false };
        let outcome = lab.boot(plan, &kernel, programs).and_then(|()| scenario(&lab));
        let outcome = match (outcome, lab.check_consoles(plan.allows_oom_kills)) {
            (Err(error), Err(kernel_failure)) => Err(error.context(kernel_failure)),
            (outcome, consoles) => consoles.and(outcome),
        };
        lab.passed = outcome.is_ok();
        outcome
    }

    /// The guest that uses lent RAM.
    pub fn borrower(&self) -> &Guest {
        &self.guests[0]
    }

    /// The guests that lend RAM.
    pub fn donors(&self) -> &[Guest] {
        &self.guests[1..]
    }

    /// The kind of RDMA that the guests have.
    pub fn fabric(&self) -> Fabric {
        self.fabric
    }

    /// The run's own directory. The guests see it, read-only, under the same path.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    fn boot(&mut self, plan: Plan, kernel: &Kernel, programs: &Path) -> Result<()> {
        self.copy_programs(programs)?;
        fs::write(
            self.directory.join(INITRAMFS),
            initramfs::build(kernel, self.fabric, &self.directory, plan.has_systemd)?,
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

    /// Copies the programs under test into the run's directory. Guests page programs in from the
    /// host's files, so a rebuild during the run must not change the files that they are running.
    fn copy_programs(&self, programs: &Path) -> Result<()> {
        let bin = self.directory.join("bin");
        fs::create_dir(&bin)?;
        for name in PROGRAMS {
            fs::copy(programs.join(name), bin.join(name)).with_context(|| {
                let place = programs.display();
                format!("cannot copy {name} from {place}; run `cargo build --release --workspace`")
            })?;
        }
        // Make the programs accessible to all, since a scenario may run them as an ordinary user.
        for path in PROGRAMS.map(|name| bin.join(name)).iter().chain([&bin, &self.directory]) {
            fs::set_permissions(path, Permissions::from_mode(0o755))?;
        }
        Ok(())
    }

    fn check_consoles(&self, allows_oom_kills: bool) -> Result<()> {
        for guest in &self.guests {
            if let Some(kernel_failure) = guest.kernel_failure(allows_oom_kills)? {
                bail!("the kernel of {} is in trouble: {kernel_failure}", guest.name());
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

/// Ends the guests, and removes the run's directory. After a failure it keeps the directory, logs
/// the guests' state there, and prints the ends of the logs. Doing this on drop covers a scenario
/// that panics too.
impl Drop for Lab {
    fn drop(&mut self) {
        for guest in self.guests.iter().filter(|_| !self.passed) {
            let _fails_if_it_is_dead = guest.log_state();
        }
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
