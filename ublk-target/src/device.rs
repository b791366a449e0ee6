//! A ublk device's life cycle, and the thread that sends the driver its control commands.
//!
//! ```text
//! absent ──add──▶ added ──start──▶ live ──stop──▶ stopped ──delete──▶ absent
//!                                  │  ▲
//!                      worker dies ▼  │ the next worker recovers and starts it
//!                                quiesced
//! ```
//!
//! Removing a device that is in use would lose its users' pages. So if a queue thread fails while
//! serving, or a recovery fails, the device is left for the next worker, and its I/O waits.
//!
//! The control commands block, some until I/O has drained, and libublk ties them to one thread. So
//! they run on the "ublk" thread, and the daemon's control thread stays free to reconnect.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::{fs, io};

use crossbeam_channel::{Receiver, Sender};
use libublk::ctrl::{UblkCtrl, UblkCtrlBuilder};
use libublk::io::UblkDev;
use libublk::{UblkFlags, sys};
use swapmeet_host::{harden, numa};
use swapmeet_protocol::{Bytes, VolumeId};
use swapmeet_queue::{DEPTH, Queue, Shape};
use tokio::sync::oneshot;

use crate::parameters::parameters;
use crate::serve::{SECTOR_BYTES, Server};
use crate::settings;
use crate::{Prepared, UblkError, failed_to, recovery};

/// A block device that is being served. Dropping this starts to remove the device.
pub struct Device {
    path: PathBuf,
    is_recovered: bool,
    stop: Sender<()>,
    sizes: Sender<u64>,
    removed: oneshot::Receiver<Result<(), UblkError>>,
}

type Thread = JoinHandle<Result<(), UblkError>>;

/// The "ublk" thread's state: the device's control handle, and the queue threads that serve it.
struct Owner {
    control: UblkCtrl,
    threads: Vec<Thread>,
    is_stopping: Arc<AtomicBool>,
}

impl Device {
    /// Serves `volume` with a thread for each of `queues`, whose buffers hold `buffer_bytes`. Takes
    /// over the device that a dead worker has left for the volume, if there is one, and otherwise
    /// adds a new device.
    pub async fn start(
        _: &Prepared,
        volume: VolumeId,
        shape: Shape,
        queues: Vec<Queue>,
        buffer_bytes: usize,
    ) -> Result<Self, UblkError> {
        let (started, path) = oneshot::channel();
        let (ended, mut removed) = oneshot::channel();
        let (stop, stopped) = crossbeam_channel::bounded(1);
        let (queue_ended, (sizes, new_sizes)) = (stop.clone(), crossbeam_channel::unbounded());
        harden::spawn("ublk", move || {
            let _ = ended.send(run_device(
                volume,
                shape,
                (queues, buffer_bytes.try_into().unwrap_or(u32::MAX)),
                started,
                &queue_ended,
                (&stopped, &new_sizes),
            ));
        })
        .map_err(no_thread)?;
        match path.await {
            Ok((path, is_recovered)) => Ok(Self { path, is_recovered, stop, sizes, removed }),
            Err(_) => Err(outcome(&mut removed).await.expect_err("it ended without starting")),
        }
    }

    /// The device's path, `/dev/ublkbN`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// True if the device was taken over from an earlier worker, and not newly added.
    pub fn is_recovered(&self) -> bool {
        self.is_recovered
    }

    /// Has the device grow to `size_bytes`, and returns at once. A warning is logged if the kernel
    /// cannot do that.
    pub fn grow(&self, size_bytes: u64) {
        let _ = self.sizes.send(size_bytes);
    }

    /// Starts to remove the device, and returns at once. The removal ends only once the device's
    /// I/O has ended.
    pub fn stop(&self) {
        let _ = self.stop.try_send(());
    }

    /// Waits until the device is gone, whoever removed it. The wait is safe to cancel, but must not
    /// be repeated once it has returned.
    pub async fn removed(&mut self) -> Result<(), UblkError> {
        outcome(&mut self.removed).await
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.stop();
    }
}

async fn outcome(removed: &mut oneshot::Receiver<Result<(), UblkError>>) -> Result<(), UblkError> {
    removed.await.expect("a panic ends the process")
}

fn no_thread(error: io::Error) -> UblkError {
    UblkError::Driver("start a thread", error)
}

/// The "ublk" thread: adds or recovers the device, starts it, and reports its path on `started`.
/// Removes the device when `stopped` gets a message, from [`Device::stop`] or an ending queue
/// thread. Until then it grows the device to each of `sizes`.
fn run_device(
    volume: VolumeId,
    shape: Shape,
    (queues, buffer_bytes): (Vec<Queue>, u32),
    started: oneshot::Sender<(PathBuf, bool)>,
    queue_ended: &Sender<()>,
    (stopped, sizes): (&Receiver<()>, &Receiver<u64>),
) -> Result<(), UblkError> {
    let recovered = recovery::begin_recovery(volume, buffer_bytes)?;
    let is_recovered = recovered.is_some();
    let control = recovered.map_or_else(|| Owner::add(volume, queues.len(), buffer_bytes), Ok)?;
    let mut owner = Owner { control, threads: Vec::new(), is_stopping: Arc::default() };
    let served = owner.start(shape, queues, queue_ended).map(|path| {
        if !is_recovered && !shape.has_origin {
            settings::throttle_writes_sooner(owner.control.dev_info().dev_id);
        }
        if started.send((path, is_recovered)).is_ok() {
            // A device that has been taken over has the size that the last worker gave it.
            let mut size_bytes = Some(shape.size_bytes);
            while let Some(bytes) = size_bytes {
                owner.grow(bytes);
                size_bytes = crossbeam_channel::select! {
                    recv(stopped) -> _ => None,
                    recv(sizes) -> bytes => bytes.ok(),
                };
            }
        }
    });
    // If a recovered device failed to start, leave it for the next worker, since it is in use.
    if is_recovered && served.is_err() { served } else { owner.remove(volume).and(served) }
}

impl Owner {
    fn add(volume: VolumeId, queues: usize, buffer_bytes: u32) -> Result<UblkCtrl, UblkError> {
        let recovery = u64::from(sys::UBLK_F_USER_RECOVERY | sys::UBLK_F_USER_RECOVERY_REISSUE);
        let control = UblkCtrlBuilder::default()
            .name("swapmeet")
            .nr_queues(queues.try_into().unwrap_or(u16::MAX))
            .depth(DEPTH)
            .io_buf_bytes(buffer_bytes)
            .ctrl_flags(recovery)
            .ctrl_target_flags(recovery::label(volume))
            .dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV)
            .build()
            .map_err(failed_to("add a ublk device"))?;
        // Remove any JSON file that another ublk server has left under this device id. libublk
        // would read it at each recovery, when it may be swapped out.
        let _ = fs::remove_file(control.run_path());
        // The kernel silently clears the flags that it does not support, so read them back.
        control.read_dev_info().map_err(failed_to("read the device's settings"))?;
        let needed = recovery | u64::from(sys::UBLK_F_CMD_IOCTL_ENCODE);
        if control.dev_info().flags & needed != needed {
            return Err(UblkError::OldDriver);
        }
        Ok(control)
    }

    fn start(
        &mut self,
        shape: Shape,
        queues: Vec<Queue>,
        queue_ended: &Sender<()>,
    ) -> Result<PathBuf, UblkError> {
        let describe = |device: &mut UblkDev| {
            device.tgt.dev_size = shape.size_bytes;
            device.tgt.params = parameters(shape, device.dev_info.max_io_buf_bytes);
            Ok(())
        };
        let device = UblkDev::new(self.control.get_name(), describe, &self.control);
        let device = Arc::new(device.map_err(failed_to("open the ublk device"))?);
        // The kernel mishandles a worker that dies while only some of its queues are ready. So the
        // queue threads wait for a signal, and all start together.
        let (start_signal, start_waiter) = crossbeam_channel::bounded::<()>(queues.len());
        for (number, queue) in (0..).zip(queues) {
            self.start_queue(
                device.clone(),
                number,
                queue,
                start_waiter.clone(),
                queue_ended.clone(),
            )?;
        }
        self.threads.iter().for_each(|_| start_signal.try_send(()).unwrap_or(()));
        // libublk returns EBUSY as `Ok` with a negative status, so turn that into an error.
        let started = self.control.start_dev(&device).and_then(|status| match status {
            0.. => Ok(()),
            errno => Err(libublk::UblkError::OtherError(errno)),
        });
        started.map_err(failed_to("start the ublk device"))?;
        settings::apply(device.dev_info.dev_id);
        Ok(self.control.get_bdev_path().into())
    }

    /// Makes the device `size_bytes` large, if it is smaller.
    fn grow(&self, size_bytes: u64) {
        let mut params = sys::ublk_params::default();
        let sectors = self.control.get_params(&mut params).map(|_| params.basic.dev_sectors);
        if sectors.is_ok_and(|it| it * u64::from(SECTOR_BYTES) >= size_bytes) {
            return;
        }
        let (path, size) = (self.control.get_bdev_path(), Bytes(size_bytes));
        match self.control.update_size(size_bytes) {
            Ok(0..) => log::info!("{path} has grown to {size}"),
            _ => log::warn!(
                "{path} gets its new size of {size} at its next attach. Growing it in use takes \
                 Linux 6.16"
            ),
        }
    }

    fn start_queue(
        &mut self,
        device: Arc<UblkDev>,
        number: u16,
        queue: Queue,
        start_signal: Receiver<()>,
        ended: Sender<()>,
    ) -> Result<(), UblkError> {
        let (ready, thread_id) = crossbeam_channel::bounded(1);
        let is_stopping = self.is_stopping.clone();
        let thread = harden::spawn(&format!("queue-{number}"), move || {
            let mut server = Server::new(&device, number, queue)?;
            let _ = ready.send(rustix::thread::gettid());
            let served = if start_signal.recv().is_ok() { server.run() } else { Ok(()) };
            // Removing the device would lose the pages of whoever uses it. If this process dies
            // instead, the kernel keeps the device and reissues its I/O to the next worker.
            if let Err(error) = &served
                && !is_stopping.load(SeqCst)
            {
                log::error!("{error}. Leaving the device for the next worker");
                harden::crash();
            }
            // Have the "ublk" thread stop the device now, before `server` is dropped: after an
            // error, that drop cannot finish until the device has been stopped.
            let _ = ended.try_send(());
            served
        });
        let thread = thread.map_err(no_thread)?;
        let Ok(thread_id) = thread_id.recv() else { return join(thread) };
        if should_pin(self.control.dev_info().nr_hw_queues) {
            self.control.set_thread_affinity(number, thread_id.as_raw_pid());
        }
        self.threads.push(thread);
        Ok(())
    }

    fn remove(self, volume: VolumeId) -> Result<(), UblkError> {
        self.is_stopping.store(true, SeqCst);
        // Stopping fails only if somebody else has already removed the device.
        let _ = self.control.stop_dev();
        let served = self.threads.into_iter().map(join).fold(Ok(()), Result::and);
        served.and(recovery::delete(self.control, volume))
    }
}

/// Whether to pin each thread of a device with `queues` to the CPUs that submit to its queue.
///
/// A process that is already confined to some CPUs stays so, since the NIC's NUMA node matters
/// more. Nor is a thread pinned to a single CPU: with real-time scheduling it would preempt the
/// submitter at every request, and never get a batch.
fn should_pin(queues: u16) -> bool {
    !numa::is_confined() && swapmeet_host::cpus() / 2 >= queues
}

fn join(thread: Thread) -> Result<(), UblkError> {
    thread.join().expect("a panic ends the process")
}
