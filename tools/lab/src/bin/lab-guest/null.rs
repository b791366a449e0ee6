//! A ublk device that does no work. The benchmark uses it to measure the cost of ublk itself.

use anyhow::Result;
use libublk::ctrl::{UblkCtrl, UblkCtrlBuilder};
use libublk::io::{BufDesc, BufDescList, UblkDev, UblkQueue};
use libublk::{UblkError, UblkFlags, UblkIORes};
use swapmeet_lab::MIB;

pub(crate) fn serve(mib: u64) -> Result<()> {
    let device = UblkCtrlBuilder::default().name("null").depth(32).io_buf_bytes(64 << 10);
    let device = device.nr_queues(std::thread::available_parallelism()?.get().try_into()?);
    let describe = |device: &mut UblkDev| {
        device.set_default_params(mib * MIB);
        Ok(())
    };
    device.dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV).build()?.run_target(
        describe,
        |number, device| answer(number, device).unwrap_or_else(|error| eprintln!("{error}")),
        |device: &UblkCtrl| println!("{}", device.get_bdev_path()),
    )?;
    Ok(())
}

/// Removes the null device `/dev/ublkb<number>`, which ends the process that serves it.
pub(crate) fn remove(number: u16) -> Result<()> {
    UblkCtrl::new_simple(number.into())?.del_dev()?;
    Ok(())
}

fn answer(number: u16, device: &UblkDev) -> Result<(), UblkError> {
    let buffers = device.alloc_queue_io_bufs();
    let queue = UblkQueue::new(number, device)?;
    queue.submit_fetch_commands_unified(BufDescList::Slices(Some(&buffers)))?.wait_and_handle_io(
        |queue, tag, _| {
            let done = UblkIORes::Result((queue.get_iod(tag).nr_sectors << 9).cast_signed());
            let buffer = BufDesc::Slice(buffers[usize::from(tag)].as_slice());
            let _ = queue.complete_io_cmd_unified(tag, buffer, Ok(done));
        },
    );
    Ok(())
}
