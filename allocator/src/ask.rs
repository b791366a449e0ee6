//! What a GiB is worth to a donor's own host.
//!
//! The kernel counts the pages that it had to fetch again, but not how much RAM would have kept
//! them. Miss ratios mostly fall as a power of a cache's size, so the slope is taken to be the
//! stall divided by the RAM that those pages now compete for.

use std::time::Duration;

use swapmeet_protocol::Price;

/// About what an SSD takes for a page.
const REFAULT_COST: f64 = 100e-6;
/// Less stall than this is noise.
const LEAST_STALL: f64 = 0.001;
/// More than this, by the kernel's own account, counts even if refaults do not explain it.
const GUARD_RAIL: f64 = 0.1;
const LEAST_CURE_BYTES: u64 = 32 << 20;
/// An ask falls slowly, so that a host which has just been relieved does not look cheap.
const RISING_HALF_LIFE: f64 = 1.0;
const FALLING_HALF_LIFE: f64 = 10.0;
/// A host that stalls wants this part of its own RAM more each second, and sees what comes of it.
const PACE: u64 = 32;

/// How a host has fared over some time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Strain {
    /// How long that was.
    pub time: Duration,
    /// Pages of files that were read again after their eviction, and pages that were swapped in.
    pub refaults: u64,
    /// For how much of the time something waited for memory.
    pub stalled: Duration,
    /// The RAM that the host's own work has, and that reclaim takes from.
    pub own_bytes: u64,
    /// Whether it has RAM that nothing uses.
    pub is_idle: bool,
}

/// A donor's valuation of its own RAM.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ask {
    seconds: f64,
    wish_bytes: u64,
}

impl Ask {
    /// Takes in the latest measurement.
    pub fn sense(&mut self, strain: Strain) {
        let seconds = strain.time.as_secs_f64().max(f64::EPSILON);
        let stalled = Some(strain.stalled.as_secs_f64() / seconds).filter(|&it| it > GUARD_RAIL);
        let stall = (strain.refaults as f64 * REFAULT_COST / seconds).max(stalled.unwrap_or(0.0));
        let stall = if strain.is_idle || stall < LEAST_STALL { 0.0 } else { stall };
        let cure_bytes = strain.own_bytes.max(LEAST_CURE_BYTES);
        let slope = stall * f64::from(1 << 30) / cure_bytes as f64;
        let half_life = if slope > self.seconds { RISING_HALF_LIFE } else { FALLING_HALF_LIFE };
        self.seconds = slope + (self.seconds - slope) * 0.5f64.powf(seconds / half_life);
        if slope == 0.0 && self.seconds < LEAST_STALL {
            self.seconds = 0.0;
        }
        self.wish_bytes = if stall > 0.0 { cure_bytes / PACE } else { 0 };
    }

    /// Its price.
    pub fn price(&self) -> Price {
        Price::new(self.seconds)
    }

    /// How much it would take back each second from those who value it less.
    pub fn wish_bytes(&self) -> u64 {
        self.wish_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(ask: &mut Ask, seconds: u32, strain: Strain) -> (f64, u64) {
        let time = Duration::from_secs(1);
        (0..seconds).for_each(|_| ask.sense(Strain { time, own_bytes: 2 << 30, ..strain }));
        ((ask.price().seconds() * 100.0).round() / 100.0, ask.wish_bytes() >> 20)
    }

    #[test]
    fn only_a_host_that_is_short_asks_and_it_stops_wishing_before_it_gets_cheap() {
        let (ask, calm) = (&mut Ask::default(), Strain::default());
        assert_eq!(after(ask, 20, Strain { refaults: 4000, is_idle: true, ..calm }), (0.0, 0));
        assert_eq!(after(ask, 20, Strain { stalled: Duration::from_millis(50), ..calm }), (0.0, 0));
        assert_eq!(after(ask, 20, Strain { refaults: 4000, ..calm }), (0.2, 64));
        assert_eq!(after(ask, 10, calm), (0.1, 0));
        assert_eq!(after(ask, 20, Strain { stalled: Duration::from_millis(800), ..calm }).0, 0.4);
        after(ask, 100, calm);
        assert_eq!(ask.price(), Price::ZERO);
    }
}
