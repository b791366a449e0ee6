//! Finds the device that a dead worker has left, and makes it ready for a new one.
//!
//! The kernel keeps such a device, holds its I/O, and reissues what was in flight.

use std::time::{Duration, Instant};
use std::{fs, io, thread};

use libublk::ctrl::{UblkCtrl, UblkCtrlBuilder};
use libublk::{UblkFlags, sys};
use swapmeet_protocol::VolumeId;

use crate::{UblkError, failed_to};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The block layer's own timeout is the kernel's last way to notice a dead worker.
const QUIESCE_DEADLINE: Duration = Duration::from_secs(40);

/// What a volume's device carries in the field that the kernel keeps for its server.
pub(crate) fn label(volume: VolumeId) -> u64 {
    u64::from_le_bytes(volume.0.first_chunk().copied().unwrap_or_default())
}

/// Whether this host has a device of `volume`. Ask only where no worker serves it.
pub fn is_waiting(volume: VolumeId) -> bool {
    find(volume).is_some()
}

/// The device of `volume`, ready for its queues, if there is one that had been started.
pub(crate) fn reclaim(volume: VolumeId) -> Result<Option<UblkCtrl>, UblkError> {
    let Some(control) = find(volume) else { return Ok(None) };
    let deadline = Instant::now() + QUIESCE_DEADLINE;
    while u32::from(control.dev_info().state) == sys::UBLK_S_DEV_LIVE && Instant::now() < deadline {
        thread::sleep(POLL_INTERVAL);
        control.read_dev_info().map_err(failed_to("read the device's state"))?;
    }
    if u32::from(control.dev_info().state) == sys::UBLK_S_DEV_DEAD {
        let _ = control.del_dev_async();
        return Ok(None);
    }
    match control.start_user_recover().map_err(failed_to("recover the ublk device")) {
        Ok(0..) => Ok(Some(control)),
        // The last worker died after this very step.
        Err(UblkError::Driver(_, error)) if error.raw_os_error() == Some(libc::EINVAL) => {
            Ok(Some(control))
        }
        Ok(errno) => {
            Err(UblkError::Driver("recover the ublk device", io::Error::from_raw_os_error(-errno)))
        }
        Err(error) => Err(error),
    }
}

fn find(volume: VolumeId) -> Option<UblkCtrl> {
    let open = |entry: fs::DirEntry| {
        let id: u16 = entry.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok()?;
        let builder = UblkCtrlBuilder::default().name("swapmeet").id(id.into());
        builder.dev_flags(UblkFlags::UBLK_DEV_F_RECOVER_DEV).build().ok()
    };
    let devices = fs::read_dir("/sys/class/ublk-char").ok()?.flatten();
    devices.filter_map(open).find(|control| control.dev_info().ublksrv_flags == label(volume))
}
