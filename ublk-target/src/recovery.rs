//! Finds the ublk device that a dead worker has left, and prepares it for a new worker or deletes
//! it.
//!
//! The kernel keeps such a device, holds its I/O, and reissues what was in flight.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use libublk::ctrl::{UblkCtrl, UblkCtrlBuilder};
use libublk::{UblkFlags, sys};
use swapmeet_host::harden;
use swapmeet_protocol::VolumeId;

use crate::{UblkError, failed_to};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How long to wait for the kernel to notice that a device's worker has died. This outlasts the
/// block layer's request timeout, which is the kernel's last way to notice.
const QUIESCE_DEADLINE: Duration = Duration::from_secs(40);
/// How long to wait for a synchronous deletion, which ends only when nobody has the device open.
const DELETE_DEADLINE: Duration = Duration::from_secs(2);

/// The label by which a volume's device is found again: the first 8 bytes of the volume's id. The
/// kernel stores it in the device's `ublksrv_flags`, a field reserved for the server.
pub(crate) fn label(volume: VolumeId) -> u64 {
    u64::from_le_bytes(volume.0.first_chunk().copied().unwrap_or_default())
}

/// True if this host has a ublk device for `volume`. Call this only when no worker serves the
/// volume: only then does the device's existence mean that it is waiting for recovery.
pub fn has_device(volume: VolumeId) -> bool {
    find(volume).is_some()
}

/// The `/dev/ublkbN` of `volume`, whether or not a worker serves it.
pub fn path_of(volume: VolumeId) -> Option<String> {
    find(volume).map(|control| control.get_bdev_path())
}

/// The size of the buffers with which the device of `volume` was added, if there is such a device.
pub(crate) fn buffer_bytes_of(volume: VolumeId) -> Option<usize> {
    find(volume)?.dev_info().max_io_buf_bytes.try_into().ok()
}

/// Deletes the stopped device of `volume`, without waiting for those who still have it open.
///
/// Before Linux 6.11 there is only the synchronous delete command, which deletes the device and
/// then waits until nobody has it open. So that command runs on a thread of its own, which may be
/// left waiting.
pub(crate) fn delete(control: UblkCtrl, volume: VolumeId) -> Result<(), UblkError> {
    // Dropping a device that this process has added would send the synchronous command.
    control.disown();
    if control.del_dev_async().is_ok() {
        return Ok(());
    }
    let (sender, outcome) = crossbeam_channel::bounded(1);
    harden::spawn("ublk-delete", move || {
        // The search finds nothing if somebody else has deleted the device.
        let deleted = find(volume).map_or(Ok(0), |control| control.del_dev());
        let _ = sender.send(deleted.map(drop).map_err(failed_to("delete the ublk device")));
    })
    .map_err(|error| UblkError::Driver("start a thread", error))?;
    outcome.recv_timeout(DELETE_DEADLINE).unwrap_or_else(|_| match has_device(volume) {
        true => Err(UblkError::Driver("delete the ublk device", io::ErrorKind::TimedOut.into())),
        false => Ok(()),
    })
}

/// Starts the recovery of `volume`'s device, and returns it ready for new queue threads. Returns
/// `None` if there is no device, or only a stopped or never started one, which this deletes.
/// Fails if the device's requests would overrun buffers of `buffer_bytes`.
pub(crate) fn begin_recovery(
    volume: VolumeId,
    buffer_bytes: u32,
) -> Result<Option<UblkCtrl>, UblkError> {
    let Some(control) = find(volume) else { return Ok(None) };
    let deadline = Instant::now() + QUIESCE_DEADLINE;
    while u32::from(control.dev_info().state) == sys::UBLK_S_DEV_LIVE && Instant::now() < deadline {
        thread::sleep(POLL_INTERVAL);
        control.read_dev_info().map_err(failed_to("read the device's state"))?;
    }
    if u32::from(control.dev_info().state) == sys::UBLK_S_DEV_DEAD {
        return delete(control, volume).map(|()| None);
    }
    if control.dev_info().max_io_buf_bytes > buffer_bytes {
        let cause = io::Error::other("its requests are larger than this worker's buffers");
        return Err(UblkError::Driver("recover the ublk device", cause));
    }
    match control.start_user_recover().map_err(failed_to("recover the ublk device")) {
        Ok(0..) => Ok(Some(control)),
        // EINVAL means that recovery has already begun: the previous worker died after this step.
        Err(UblkError::Driver(_, error)) if error.raw_os_error() == Some(libc::EINVAL) => {
            Ok(Some(control))
        }
        Ok(errno) => {
            Err(UblkError::Driver("recover the ublk device", io::Error::from_raw_os_error(-errno)))
        }
        Err(error) => Err(error),
    }
}

/// Finds `volume`'s device by its label.
///
/// libublk reads the JSON file of each device that it opens. Other ublk servers' devices have such
/// a file, on a tmpfs, where it may be swapped out to the very device that is sought. So devices
/// with a JSON file are opened last.
fn find(volume: VolumeId) -> Option<UblkCtrl> {
    let id = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok();
    let mut ids: Vec<u16> =
        fs::read_dir("/sys/class/ublk-char").ok()?.flatten().filter_map(id).collect();
    ids.sort_by_cached_key(|id| {
        Path::new(&format!("{}/{id:04}.json", UblkCtrl::run_dir())).exists()
    });
    let open = |id: u16| {
        let builder = UblkCtrlBuilder::default().name("swapmeet").id(id.into());
        builder.dev_flags(UblkFlags::UBLK_DEV_F_RECOVER_DEV).build().ok()
    };
    ids.into_iter()
        .filter_map(open)
        .find(|control| control.dev_info().ublksrv_flags == label(volume))
}
