//! The block layer's settings for a device that has been started, which are files in sysfs.
//!
//! A write to such a file waits for all I/O on the device, and a recovered device may have a
//! backlog. So a setting is written only if it differs.

use std::fs;

use swapmeet_queue::DEPTH;

/// The kernel's target for a read's latency, in microseconds, which is meant for flash.
const KERNEL_TARGET_US: &str = "2000";
/// The target for remote RAM. A lower one would throttle writes on a network that is merely long.
const TARGET_US: &str = "1000";

/// Gives device `number` the settings that it must have.
///
/// It gets no I/O scheduler, which only adds latency to RAM, and allocates on the way to swap. One
/// tag always stays free, because the kernel then notices at once if this process dies.
pub(crate) fn apply(number: u32) {
    for (setting, value) in [("scheduler", "none"), ("nr_requests", &(DEPTH - 1).to_string())] {
        if !is_set(number, setting, value) {
            set(number, setting, value);
        }
    }
}

/// Lowers the read latency above which the kernel throttles a new device's writes, if it throttles
/// them at all. Otherwise writes can take every tag of a device with one queue, and a read then
/// waits until three of them have ended.
pub(crate) fn throttle_writes_sooner(number: u32) {
    if is_set(number, "wbt_lat_usec", KERNEL_TARGET_US) {
        set(number, "wbt_lat_usec", TARGET_US);
    }
}

fn is_set(number: u32, setting: &str, value: &str) -> bool {
    fs::read_to_string(path(number, setting))
        .is_ok_and(|text| text.trim() == value || text.contains(&format!("[{value}]")))
}

fn set(number: u32, setting: &str, value: &str) {
    let path = path(number, setting);
    if let Err(error) = fs::write(&path, value) {
        log::warn!("cannot set {path} to {value}: {error}");
    }
}

fn path(number: u32, setting: &str) -> String {
    format!("/sys/block/ublkb{number}/queue/{setting}")
}
