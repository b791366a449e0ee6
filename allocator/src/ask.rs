//! What a GiB is worth to a donor's own host.
//!
//! The kernel counts the pages that it had to fetch again, but not how much RAM would have kept
//! them. That *cure* is learnt from how the stall changes when the host's RAM does. At first it is
//! taken to be as much again as the host has, since miss ratios mostly fall as a power of size.

use std::time::Duration;

use swapmeet_protocol::Price;
use swapmeet_protocol::limits::PAGE_BYTES;

/// About what an SSD takes for a page.
const REFAULT_COST: f64 = 100e-6;
/// Less stall than this is noise.
const LEAST_STALL: f64 = 0.001;
/// More than this, by the kernel's own account, counts even if refaults do not explain it.
const GUARD_RAIL: f64 = 0.1;
const LEAST_OWN_BYTES: f64 = (32 << 20) as f64;
/// An ask falls slowly, so that a host which has just been relieved does not look cheap.
const RISING_HALF_LIFE: f64 = 1.0;
const FALLING_HALF_LIFE: f64 = 10.0;
/// A host that has just enough shows no stall, but would if it lent any more.
const CURED_HALF_LIFE: f64 = 120.0;
/// A host that stalls wants this part of its own RAM more each second, and sees what comes of it.
const STEP: f64 = 1.0 / 32.0;

/// How a host has fared over some time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Strain {
    /// How long that was.
    pub time: Duration,
    /// Pages of files that were read again after their eviction, and pages that were swapped in.
    pub refaults: u64,
    /// For how much of the time something waited for memory.
    pub stalled: Duration,
    /// The RAM that the host's own work uses, and that reclaim takes from.
    pub own_bytes: u64,
    /// Whether it has RAM that nothing uses.
    pub is_idle: bool,
}

/// A donor's valuation of its own RAM.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ask {
    seconds: f64,
    wish_bytes: u64,
    cure_bytes: Option<f64>,
    /// The host's own RAM and its stall when the cure was last learnt.
    landmark: (f64, f64),
}

impl Ask {
    /// Takes in the latest measurement.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    pub fn sense(&mut self, strain: Strain) {
        let seconds = strain.time.as_secs_f64().max(f64::EPSILON);
        let stalled = Some(strain.stalled.as_secs_f64() / seconds).filter(|&it| it > GUARD_RAIL);
        let stall = (strain.refaults as f64 * REFAULT_COST / seconds).max(stalled.unwrap_or(0.0));
        let stall = if strain.is_idle || stall < LEAST_STALL { 0.0 } else { stall };
        let own_bytes = LEAST_OWN_BYTES.max(strain.own_bytes as f64);
        self.learn(own_bytes, stall);
        let slope = stall * f64::from(1 << 30) / self.cure_bytes.unwrap_or(own_bytes);
        let half_life = match slope > self.seconds {
            true => RISING_HALF_LIFE,
            false if stall == 0.0 && !strain.is_idle => CURED_HALF_LIFE,
            false => FALLING_HALF_LIFE,
        };
        self.seconds = slope + (self.seconds - slope) * 0.5f64.powf(seconds / half_life);
        if slope == 0.0 && self.seconds < LEAST_STALL {
            *self = Self::default();
        }
        // RAM helps only once it is filled, so there is no use in getting far ahead of that.
        let usable_bytes = 2.0 * stall / REFAULT_COST * PAGE_BYTES as f64;
        self.wish_bytes = usable_bytes.min(own_bytes * STEP) as u64;
    }

    /// A change of workload can pass for an effect, so one step counts for half, and within bounds.
    fn learn(&mut self, own_bytes: f64, stall: f64) {
        let (gained_bytes, relief) = (own_bytes - self.landmark.0, self.landmark.1 - stall);
        if self.landmark.1 == 0.0 || stall == 0.0 {
            self.landmark = (own_bytes, stall);
        } else if gained_bytes.abs() >= own_bytes * STEP {
            let seen = Some(stall * gained_bytes / relief).filter(|it| *it > 0.0);
            let seen = seen.unwrap_or(f64::MAX).clamp(own_bytes * STEP, 2.0 * own_bytes);
            self.cure_bytes = Some((seen * self.cure_bytes.unwrap_or(own_bytes)).sqrt());
            self.landmark = (own_bytes, stall);
        }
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
        assert_eq!(after(ask, 20, Strain { refaults: 4000, ..calm }), (0.2, 31));
        assert_eq!(after(ask, 120, calm), (0.1, 0));
        let stalled = Duration::from_millis(800);
        assert_eq!(after(ask, 20, Strain { stalled, ..calm }), (0.4, 62));
        after(ask, 100, Strain { is_idle: true, ..calm });
        assert_eq!(ask.price(), Price::ZERO);
    }

    #[test]
    fn it_learns_whether_more_ram_helps() {
        let ask_at_the_end = |refaults: fn(u64) -> u64| {
            let (mut ask, time) = (Ask::default(), Duration::from_secs(1));
            for mib in 1024..1536 {
                let (refaults, own_bytes) = (refaults(mib), mib << 20);
                ask.sense(Strain { time, refaults, own_bytes, ..Strain::default() });
            }
            ask.price().seconds()
        };
        // Both end at 1000 refaults a second. The first saves 10 with each MiB, or 1 s with a GiB.
        assert!((0.5..1.1).contains(&ask_at_the_end(|mib| 10 * (1635 - mib))));
        assert!(ask_at_the_end(|_| 1000) < 0.04);
    }
}
