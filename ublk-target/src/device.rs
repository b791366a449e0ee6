//! A ublk device's life: added, started, stopped and deleted.
//!
//! Those commands block, some until I/O has drained, and libublk ties them to one thread. So they
//! get a thread of their own, and the control thread stays free to reconnect.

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
use swapmeet_protocol::VolumeId;
use swapmeet_queue::{BUFFER_BYTES, DEPTH, Queue, Shape};
use tokio::sync::oneshot;

use crate::parameters::parameters;
use crate::serve::Server;
use crate::{Prepared, UblkError, failed_to, recovery};

/// A block device that is being served.
pub struct Device {
    path: PathBuf,
    is_recovered: bool,
    stop: Sender<()>,
    removed: oneshot::Receiver<Result<(), UblkError>>,
}

type Thread = JoinHandle<Result<(), UblkError>>;

/// The kernel's side of a device, and the threads that serve it.
struct Owner {
    control: UblkCtrl,
    threads: Vec<Thread>,
    is_stopping: Arc<AtomicBool>,
}

impl Device {
    /// Adds a device or takes over that of `volume`, with a thread for each of `queues`.
    pub async fn start(
        _: &Prepared,
        volume: VolumeId,
        shape: Shape,
        queues: Vec<Queue>,
    ) -> Result<Self, UblkError> {
        let (started, path) = oneshot::channel();
        let (ended, mut removed) = oneshot::channel();
        let (stop, stopped) = crossbeam_channel::bounded(1);
        let queue_ended = stop.clone();
        harden::spawn("ublk", move || {
            let _ = ended.send(own(volume, shape, queues, started, &queue_ended, &stopped));
        })
        .map_err(no_thread)?;
        match path.await {
            Ok((path, is_recovered)) => Ok(Self { path, is_recovered, stop, removed }),
            Err(_) => Err(outcome(&mut removed).await.expect_err("it ended without starting")),
        }
    }

    /// `/dev/ublkbN`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it is the one that an earlier worker served.
    pub fn is_recovered(&self) -> bool {
        self.is_recovered
    }

    /// Starts to remove the device, which takes until its I/O has ended.
    pub fn stop(&self) {
        let _ = self.stop.try_send(());
    }

    /// Waits until the device is gone, whoever removed it. It may be cancelled, but returns once.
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

fn own(
    volume: VolumeId,
    shape: Shape,
    queues: Vec<Queue>,
    started: oneshot::Sender<(PathBuf, bool)>,
    queue_ended: &Sender<()>,
    stopped: &Receiver<()>,
) -> Result<(), UblkError> {
    let recovered = recovery::reclaim(volume)?;
    let is_recovered = recovered.is_some();
    let control = recovered.map_or_else(|| Owner::add(volume, queues.len()), Ok)?;
    let mut owner = Owner { control, threads: Vec::new(), is_stopping: Arc::default() };
    let served = owner.start(shape, queues, queue_ended).map(|path| {
        if started.send((path, is_recovered)).is_ok() {
            let _ = stopped.recv();
        }
    });
    // A device that is in use stays for the next worker.
    if is_recovered && served.is_err() { served } else { owner.remove(volume).and(served) }
}

impl Owner {
    fn add(volume: VolumeId, queues: usize) -> Result<UblkCtrl, UblkError> {
        let recovery = u64::from(sys::UBLK_F_USER_RECOVERY | sys::UBLK_F_USER_RECOVERY_REISSUE);
        let control = UblkCtrlBuilder::default()
            .name("swapmeet")
            .nr_queues(queues.try_into().unwrap_or(u16::MAX))
            .depth(DEPTH)
            .io_buf_bytes(BUFFER_BYTES.try_into().unwrap_or(u32::MAX))
            .ctrl_flags(recovery)
            .ctrl_target_flags(recovery::label(volume))
            .dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV)
            .build()
            .map_err(failed_to("add a ublk device"))?;
        // A file that an earlier server has left for this id would be read at each recovery.
        let _ = fs::remove_file(control.run_path());
        // The kernel changes what it does not support, and says nothing.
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
        // The kernel mishandles a death while only some queues are ready, so all start together.
        let (go, wait) = crossbeam_channel::bounded::<()>(queues.len());
        for (number, queue) in (0..).zip(queues) {
            self.start_queue(device.clone(), number, queue, wait.clone(), queue_ended.clone())?;
        }
        self.threads.iter().for_each(|_| go.try_send(()).unwrap_or(()));
        // libublk passes EBUSY off as a success.
        let started = self.control.start_dev(&device).and_then(|status| match status {
            0.. => Ok(()),
            errno => Err(libublk::UblkError::OtherError(errno)),
        });
        started.map_err(failed_to("start the ublk device"))?;

        // A scheduler only adds latency to RAM, and allocates on the way to swap. And with one tag
        // always free, the kernel notices at once if this process dies.
        for (setting, value) in
            [("scheduler", "none".to_owned()), ("nr_requests", (DEPTH - 1).to_string())]
        {
            let path = format!("/sys/block/ublkb{}/queue/{setting}", device.dev_info.dev_id);
            let is_set =
                |text: String| text.trim() == value || text.contains(&format!("[{value}]"));
            // Writing waits for all I/O, which a recovered device may have plenty of.
            if !fs::read_to_string(&path).is_ok_and(is_set)
                && let Err(error) = fs::write(&path, &value)
            {
                log::warn!("cannot set {path} to {value}: {error}");
            }
        }
        Ok(self.control.get_bdev_path().into())
    }

    fn start_queue(
        &mut self,
        device: Arc<UblkDev>,
        number: u16,
        queue: Queue,
        go: Receiver<()>,
        ended: Sender<()>,
    ) -> Result<(), UblkError> {
        let (ready, thread_id) = crossbeam_channel::bounded(1);
        let is_stopping = self.is_stopping.clone();
        let thread = harden::spawn(&format!("queue-{number}"), move || {
            let mut server = Server::new(&device, number, queue)?;
            let _ = ready.send(rustix::thread::gettid());
            let served = if go.recv().is_ok() { server.run() } else { Ok(()) };
            // Removing the device would lose the pages of whoever uses it. If this process dies
            // instead, the kernel keeps the device and reissues its I/O to the next worker.
            if let Err(error) = &served
                && !is_stopping.load(SeqCst)
            {
                log::error!("{error}. Leaving the device for the next worker");
                harden::crash();
            }
            // After an error, the server cannot be dropped until the device has been stopped.
            let _ = ended.try_send(());
            served
        });
        let thread = thread.map_err(no_thread)?;
        let Ok(thread_id) = thread_id.recv() else { return join(thread) };
        // Being near the NIC counts for more than being near those who submit.
        if !numa::is_confined() {
            self.control.set_thread_affinity(number, thread_id.as_raw_pid());
        }
        self.threads.push(thread);
        Ok(())
    }

    fn remove(self, volume: VolumeId) -> Result<(), UblkError> {
        self.is_stopping.store(true, SeqCst);
        // This fails only if somebody else has already removed it.
        let _ = self.control.stop_dev();
        let served = self.threads.into_iter().map(join).fold(Ok(()), Result::and);
        served.and(recovery::delete(self.control, volume))
    }
}

fn join(thread: Thread) -> Result<(), UblkError> {
    thread.join().expect("a panic ends the process")
}
