//! Works out in which of its swap areas the kernel would put the next pages.

use std::collections::BTreeSet;

use anyhow::{bail, ensure};
use swapmeet_host::{SwapArea, memory};
use swapmeet_protocol::Bytes;

/// One in this many bytes of swap is left free, for when the host itself runs short. Swap with a
/// `--max` grows well before it is that full.
const RESERVE_DIVISOR: u64 = 8;
const MIN_ROOM_BYTES: u64 = 1 << 20;

/// The swap areas that are on.
pub(crate) struct SwapList {
    areas: Vec<SwapArea>,
    /// True while an area is being turned off. It is still listed then, but takes no pages.
    is_changing: bool,
}

impl SwapList {
    pub(crate) fn read() -> anyhow::Result<Self> {
        Ok(Self::new(SwapArea::list()?, memory::swap_total_bytes()?))
    }

    fn new(areas: Vec<SwapArea>, total_bytes: u64) -> Self {
        Self { is_changing: areas.iter().map(|it| it.bytes).sum::<u64>() != total_bytes, areas }
    }

    /// The ublk devices that have swap on them, as in `ublkb0`.
    pub(crate) fn devices(&self) -> BTreeSet<&str> {
        self.areas.iter().filter_map(device).collect()
    }

    /// The swap that is in use on the devices that `is_ours`.
    pub(crate) fn used_bytes(&self, is_ours: impl Fn(&str) -> bool) -> u64 {
        self.areas
            .iter()
            .filter(|it| device(it).is_some_and(&is_ours))
            .map(|it| it.used_bytes)
            .sum()
    }

    /// How much can be reclaimed now with no page going anywhere but to the devices that `is_ours`.
    /// Fails with the reason if nothing can.
    pub(crate) fn room_bytes(&self, is_ours: impl Fn(&str) -> bool) -> anyhow::Result<u64> {
        let (ours, others): (Vec<_>, Vec<_>) =
            self.areas.iter().partition(|it| device(it).is_some_and(&is_ours));
        ensure!(
            !ours.is_empty(),
            "swapmeet's swap is not on. Start `swapmeet swap --layout packed`"
        );
        ensure!(!self.is_changing, "an area of swap is being turned on or off");
        let rival = others.into_iter().max_by_key(|it| it.priority);
        let is_first = |area: &&&SwapArea| rival.is_none_or(|rival| area.priority > rival.priority);
        let first = || ours.iter().filter(is_first);
        let bytes: u64 = first().map(|it| it.bytes).sum();
        let free_bytes = bytes.saturating_sub(first().map(|it| it.used_bytes).sum());
        // Only half is offered, because the kernel may swap out more than it is asked to.
        let room_bytes = free_bytes.saturating_sub(bytes / RESERVE_DIVISOR) / 2;
        match rival {
            Some(rival) if room_bytes < MIN_ROOM_BYTES && first().count() < ours.len() => bail!(
                "the kernel would swap to {:?}, whose priority is {}, and not to the pool. Turn \
                 that off, or raise swapmeet's --priority",
                rival.path,
                rival.priority
            ),
            _ if room_bytes < MIN_ROOM_BYTES => bail!(
                "swap is short of room: of its {}, an eighth is kept free. It may be growing. If \
                 not, raise its --max",
                Bytes(bytes)
            ),
            _ => Ok(room_bytes),
        }
    }
}

/// The ublk device that `area` is, or is a partition of.
fn device(area: &SwapArea) -> Option<&str> {
    let path = area.path.to_str()?;
    let name = path.strip_prefix("/dev/").or_else(|| path.strip_prefix('/'))?;
    name.split('p').next().filter(|it| it.starts_with("ublkb"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_is_only_what_the_kernel_fills_before_any_other_swap() {
        let room_mib = |areas: &[(&str, u64, i32)], missing_mib: u64| {
            let area = |&(path, used_mib, priority): &(&str, u64, _)| SwapArea {
                path: path.into(),
                bytes: 64 << 20,
                used_bytes: used_mib << 20,
                priority,
            };
            let total_bytes = (64 * areas.len() as u64 - missing_mib) << 20;
            let list = SwapList::new(areas.iter().map(area).collect(), total_bytes);
            list.room_bytes(|it| it == "ublkb1").map(|it| it >> 20).map_err(|it| it.to_string())
        };
        let ours = [("/dev/ublkb1p1", 64, 50), ("/ublkb1p2", 8, 49)];
        assert_eq!(room_mib(&ours, 0), Ok(20));
        assert!(room_mib(&ours, 60).unwrap_err().contains("being turned"));
        assert_eq!(room_mib(&[ours[0], ours[1], ("/swapfile", 0, -2)], 0), Ok(20));
        for other in [("/dev/sda2", 0, 49), ("/dev/zram0", 0, 100), ("/dev/ublkb10", 0, 50)] {
            let reason = room_mib(&[ours[0], ours[1], other], 0).unwrap_err();
            assert!(reason.contains(other.0), "{reason}");
        }
        assert!(room_mib(&[("/dev/ublkb1", 56, 50)], 0).unwrap_err().contains("short of room"));
        assert!(room_mib(&[("/swapfile", 0, -2)], 0).unwrap_err().contains("is not on"));
    }
}
