//! Estimates a donor's *ask*: what a GiB of RAM is worth to its own host.
//!
//! The ask is the host's stall, in seconds per second, divided by its *deficit*: the additional RAM
//! that would end the stall. The kernel counts the pages that it had to fetch again, but does not
//! report the deficit. So the deficit is learnt from how the stall changes when the host's RAM
//! does. The first guess is the RAM that the host's own work uses, since miss ratios mostly fall as
//! a power of size.
//!
//! The ask moves toward each new estimate at a speed that depends on the host's state:
//!
//! ```text
//! host                                       ask     half-life
//! stalls more than the ask reflects          rises   RISING_HALF_LIFE
//! stalls less than that, or has idle RAM     falls   FALLING_HALF_LIFE
//! has no stall, and no idle RAM either       falls   JUST_ENOUGH_HALF_LIFE
//! ```
//!
//! A host with no stall wishes for no RAM back. Once its ask has decayed to noise, all that was
//! learnt is reset.

use std::time::Duration;

use swapmeet_protocol::Price;
use swapmeet_protocol::limits::PAGE_BYTES;

/// The stall charged for each refault: about what an SSD takes to read a page.
pub const REFAULT_TIME: Duration = Duration::from_micros(100);
const REFAULT_COST: f64 = REFAULT_TIME.as_secs_f64();
/// A stall below this many seconds per second is noise, and counts as zero.
const MIN_STALL: f64 = 0.001;
/// A stall that PSI reports counts only above this fraction of the time, and then even if refaults
/// do not explain it.
const PSI_THRESHOLD: f64 = 0.1;
const MIN_OWN_BYTES: f64 = (32 << 20) as f64;
/// The half-life, in seconds, with which the ask rises toward a higher estimate.
const RISING_HALF_LIFE: f64 = 1.0;
/// The half-life, in seconds, with which the ask falls. It falls slowly, so that a host which has
/// just got its RAM back does not look cheap.
const FALLING_HALF_LIFE: f64 = 10.0;
/// The half-life, in seconds, with which the ask falls while the host has neither a stall nor idle
/// RAM. Such a host has just enough, and would stall if it lent any more.
const JUST_ENOUGH_HALF_LIFE: f64 = 120.0;
/// The most that a stalling host asks back each second, as a fraction of the RAM that its own work
/// uses. A change of this size is also the smallest from which the deficit is learnt.
const STEP: f64 = 1.0 / 32.0;

/// A host's memory pressure over one sampling interval.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryPressure {
    /// The length of the interval.
    pub time: Duration,
    /// Pages of files that were read again after their eviction, and pages that were swapped in.
    pub refaults: u64,
    /// The time within the interval for which at least one task waited for memory.
    pub stalled: Duration,
    /// The RAM that the host's own work uses, and that reclaim takes from.
    pub own_bytes: u64,
    /// Whether the host has RAM that nothing uses.
    pub is_idle: bool,
}

/// A donor's valuation of its own RAM.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ask {
    /// The smoothed ask, in seconds of stall per second per GiB.
    seconds: f64,
    wish_bytes: u64,
    /// The estimated additional RAM that would end the stall. `None` until some has been learnt.
    deficit_bytes: Option<f64>,
    /// The host's own RAM and its stall at the last point of reference, against which the next
    /// change is measured.
    baseline: (f64, f64),
}

impl Ask {
    /// Updates the ask from the latest sample of memory pressure.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    pub fn observe(&mut self, pressure: MemoryPressure) {
        let seconds = pressure.time.as_secs_f64().max(f64::EPSILON);
        let stalled =
            Some(pressure.stalled.as_secs_f64() / seconds).filter(|&it| it > PSI_THRESHOLD);
        let stall = (pressure.refaults as f64 * REFAULT_COST / seconds).max(stalled.unwrap_or(0.0));
        let stall = if pressure.is_idle || stall < MIN_STALL { 0.0 } else { stall };
        let own_bytes = MIN_OWN_BYTES.max(pressure.own_bytes as f64);
        self.learn(own_bytes, stall);
        let slope = stall * f64::from(1 << 30) / self.deficit_bytes.unwrap_or(own_bytes);
        let half_life = match slope > self.seconds {
            true => RISING_HALF_LIFE,
            false if stall == 0.0 && !pressure.is_idle => JUST_ENOUGH_HALF_LIFE,
            false => FALLING_HALF_LIFE,
        };
        self.seconds = slope + (self.seconds - slope) * 0.5f64.powf(seconds / half_life);
        if slope == 0.0 && self.seconds < MIN_STALL {
            *self = Self::default();
        }
        // RAM helps only once refaults have filled it, so ask for at most twice what they fill in a
        // second.
        let usable_bytes = 2.0 * stall / REFAULT_COST * PAGE_BYTES as f64;
        self.wish_bytes = usable_bytes.min(own_bytes * STEP) as u64;
    }

    /// Updates the deficit from how the stall has changed with the host's RAM. A change of workload
    /// can look like an effect of RAM, so each observation is clamped, and then averaged
    /// geometrically with the old estimate.
    fn learn(&mut self, own_bytes: f64, stall: f64) {
        let (gained_bytes, stall_drop) = (own_bytes - self.baseline.0, self.baseline.1 - stall);
        if self.baseline.1 == 0.0 || stall == 0.0 {
            self.baseline = (own_bytes, stall);
        } else if gained_bytes.abs() >= own_bytes * STEP {
            let seen = Some(stall * gained_bytes / stall_drop).filter(|it| *it > 0.0);
            let seen = seen.unwrap_or(f64::MAX).clamp(own_bytes * STEP, 2.0 * own_bytes);
            self.deficit_bytes = Some((seen * self.deficit_bytes.unwrap_or(own_bytes)).sqrt());
            self.baseline = (own_bytes, stall);
        }
    }

    /// What a GiB is worth to the host now.
    pub fn price(&self) -> Price {
        Price::new(self.seconds)
    }

    /// The bytes that the host would take back each second from borrowers who value them less.
    pub fn wish_bytes(&self) -> u64 {
        self.wish_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(ask: &mut Ask, seconds: u32, pressure: MemoryPressure) -> (f64, u64) {
        let time = Duration::from_secs(1);
        (0..seconds)
            .for_each(|_| ask.observe(MemoryPressure { time, own_bytes: 2 << 30, ..pressure }));
        ((ask.price().seconds() * 100.0).round() / 100.0, ask.wish_bytes() >> 20)
    }

    #[test]
    fn only_a_host_that_is_short_asks_and_it_stops_wishing_before_it_gets_cheap() {
        let (ask, calm) = (&mut Ask::default(), MemoryPressure::default());
        assert_eq!(
            after(ask, 20, MemoryPressure { refaults: 4000, is_idle: true, ..calm }),
            (0.0, 0)
        );
        assert_eq!(
            after(ask, 20, MemoryPressure { stalled: Duration::from_millis(50), ..calm }),
            (0.0, 0)
        );
        assert_eq!(after(ask, 20, MemoryPressure { refaults: 4000, ..calm }), (0.2, 31));
        assert_eq!(after(ask, 120, calm), (0.1, 0));
        let stalled = Duration::from_millis(800);
        assert_eq!(after(ask, 20, MemoryPressure { stalled, ..calm }), (0.4, 62));
        after(ask, 100, MemoryPressure { is_idle: true, ..calm });
        assert_eq!(ask.price(), Price::ZERO);
    }

    #[test]
    fn it_learns_whether_more_ram_helps() {
        let ask_at_the_end = |refaults: fn(u64) -> u64| {
            let (mut ask, time) = (Ask::default(), Duration::from_secs(1));
            for mib in 1024..1536 {
                let (refaults, own_bytes) = (refaults(mib), mib << 20);
                ask.observe(MemoryPressure {
                    time,
                    refaults,
                    own_bytes,
                    ..MemoryPressure::default()
                });
            }
            ask.price().seconds()
        };
        // Both hosts end at 1000 refaults a second. The first saves 10 refaults a second with each
        // MiB, which is 1 s of stall with a GiB. More RAM does not help the second.
        assert!((0.5..1.1).contains(&ask_at_the_end(|mib| 10 * (1635 - mib))));
        assert!(ask_at_the_end(|_| 1000) < 0.04);
    }
}
