//! Sets up the block devices that are compared on one borrower, and checks that they stay whole.

use std::io::Write;
use std::time::Duration;
use std::{mem, thread};

use anyhow::{Context, Result};
use swapmeet_lab::wait_until;
use tempfile::NamedTempFile;

use super::cluster::Cluster;
use super::comparison::{Column, Comparison, Device};
use super::heap::Heap;
use super::loads::VOLUME_MIB;
use super::machine::{Machine, Network};
use super::{Options, peer};

/// The most pages of the heap that the borrower gets. Every turn copies them, which is slow under
/// emulation.
const HEAP_PAGES: usize = 1024;
/// The cleaner counts as stopped once it has written nothing for this long.
const SETTLED_AFTER: Duration = Duration::from_secs(2);

/// The selected devices. The borrower's working directory has the file `heap`, of pages to write.
pub(super) struct Testbed<'a> {
    pub(super) options: &'a Options,
    pub(super) borrower: &'a Machine<'a>,
    pub(super) donors: &'a [Machine<'a>],
    pub(super) network: Network,
    paths: Vec<(Device, String)>,
    pub(super) volumes: Vec<Volume<'a>>,
}

/// A swapmeet volume, which is named after its layout.
pub(super) struct Volume<'a> {
    pub(super) layout: Device,
    pub(super) cluster: Cluster<'a>,
    /// The process id of the parent process of the volume's daemon.
    pub(super) parent: u32,
}

impl<'a> Testbed<'a> {
    pub(super) fn start(
        options: &'a Options,
        borrower: &'a Machine<'a>,
        donors: &'a [Machine<'a>],
        network: Network,
        heap: &Heap,
    ) -> Result<Self> {
        let mut file = NamedTempFile::new()?;
        let mut pages = heap.pages.iter().step_by(heap.pages.len().div_ceil(HEAP_PAGES));
        pages.try_for_each(|page| file.write_all(page))?;
        borrower.run(&format!("cp '{}' heap", file.path().display()))?;
        // swapmeet raises this setting, and leaves it raised.
        borrower.restore_later("/proc/sys/vm/min_free_kbytes")?;

        let (paths, volumes) = (Vec::new(), Vec::new());
        let mut testbed = Self { options, borrower, donors, network, paths, volumes };
        for device in options.devices() {
            let path = match device {
                Device::Mirrored | Device::Packed => testbed.add_volume(device)?,
                Device::Zram => add_zram(borrower)?,
                Device::Peer => peer::assemble(borrower, donors, network)?,
            };
            testbed.paths.push((device, path));
        }
        Ok(testbed)
    }

    /// The block device of `device`, which must be one of those that are selected.
    pub(super) fn path(&self, device: Device) -> Result<&str> {
        Ok(&self.paths.iter().find(|it| it.0 == device).context("no such device is set up")?.1)
    }

    pub(super) fn volume(&self, layout: Device) -> Option<&Volume<'a>> {
        self.volumes.iter().find(|it| it.layout == layout)
    }

    /// Measures a row on every device, and fails if one of them has lost a copy meanwhile.
    pub(super) fn compare<const N: usize>(
        &self,
        name: &'static str,
        columns: &'static [Column; N],
        measure: impl FnMut(Device) -> Result<[f64; N]>,
    ) -> Result<Comparison> {
        let devices = self.options.devices();
        let row = Comparison::measure(self.options, name, columns, &devices, measure)?;
        self.volumes.iter().try_for_each(|it| it.cluster.check(it.layout.name()))?;
        if devices.contains(&Device::Peer) {
            peer::check(self.borrower)?;
        }
        Ok(row)
    }

    /// How much the packed volume's cleaner has written so far.
    pub(super) fn cleaned_bytes(&self) -> Result<u64> {
        let packed = self.volume(Device::Packed).context("there is no packed volume")?;
        Ok(packed.cluster.status(packed.layout.name())?.cleaned_bytes)
    }

    /// Waits until `device` has no work left from its writes. A packed volume's cleaner would slow
    /// the next device's turn.
    pub(super) fn settle(&self, device: Device) -> Result<()> {
        if device != Device::Packed {
            return Ok(());
        }
        let mut before = self.cleaned_bytes()?;
        wait_until("the cleaner stops", || {
            thread::sleep(SETTLED_AFTER);
            let now = self.cleaned_bytes()?;
            Ok(mem::replace(&mut before, now) == now)
        })
    }

    fn add_volume(&mut self, layout: Device) -> Result<String> {
        let &mut Self { options, borrower, donors, network, .. } = self;
        let (name, compress) = (layout.name(), &options.compress);
        let (words, lend_mib) = match layout {
            // Give the packed volume a small `--size`. With all of its size backed, it would have
            // so much spare room that its cleaner had little to do.
            Device::Packed => (
                format!("scratch {name} --size 16M --max {VOLUME_MIB}M --compress {compress}"),
                3 * VOLUME_MIB + 48,
            ),
            _ => (format!("swap --name {name} --size {VOLUME_MIB}M"), VOLUME_MIB),
        };
        let cluster = Cluster::start(options, borrower, donors, network, layout, lend_mib)?;
        let (parent, path) = cluster.serve(name, &words)?;
        if layout == Device::Mirrored {
            borrower.run(&format!("swapoff {path}"))?;
        }
        self.volumes.push(Volume { layout, cluster, parent });
        Ok(path)
    }
}

/// Makes a new zram device, since a real machine may be using those that it has.
fn add_zram(borrower: &Machine) -> Result<String> {
    let path = borrower.change(
        &format!(
            "modprobe zram num_devices=0; cat /sys/class/zram-control/hot_add >zram
             name=zram$(cat zram); cd /sys/block/$name
             echo zstd >comp_algorithm; echo {VOLUME_MIB}M >disksize; echo /dev/$name"
        ),
        "cat zram >/sys/class/zram-control/hot_remove",
    )?;
    Ok(path.trim().to_owned())
}
