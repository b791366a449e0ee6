//! What the last survey found in the pool, and when the next survey is due.
//!
//! A *survey* connects to every donor, to ask for its room and prices. So it runs only while the
//! volume needs something, and surveys that change nothing get rarer, down to about one connection
//! a second in a pool of any size. The back-off ends when there is a new need, or when a renewal
//! brings word that a donor has gained room.
//!
//! At most one survey is under way at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use swapmeet_protocol::limits::MAX_MEMBERS;
use swapmeet_protocol::{DonorInfo, Identity, Incarnation, Refusal};

use crate::driver::Task;
use crate::growth_room::GrowthRoom;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// Each survey of the pool that changes nothing makes the next pause this many times as long.
const BACKOFF_FACTOR: u32 = 8;
/// How long a donor is not chosen for new copies after it has advertised room but failed the
/// volume.
const EXCLUSION: Duration = Duration::from_secs(15);
const MAX_FORGOTTEN: usize = 1024;

/// What the pool has to offer, as one volume knows it.
#[derive(Default)]
pub struct PoolView {
    donors: Vec<DonorInfo>,
    /// What the last survey left for growth, less the slabs that donors have granted since.
    pub growth_room: GrowthRoom,
    /// When the survey of the pool that found `donors` began.
    as_of: Option<Instant>,
    surveying_since: Option<Instant>,
    /// When the last survey (the asking of every donor for its room and prices) ended.
    surveyed_at: Option<Instant>,
    /// How many surveys of the pool there have been since there was last a reason to expect a
    /// change.
    fruitless_surveys: u32,
    /// The donors that had room for a slab, by the last survey or by a later advert.
    with_room: BTreeSet<Incarnation>,
    /// How many slabs needed a copy at the last poll.
    needs: usize,
    /// Since when the volume has needed something from the pool, if it does.
    needy_since: Option<Instant>,
    /// The donors that are not to be chosen for new copies, each with the time at which that ends.
    excluded: BTreeMap<Incarnation, Instant>,
    /// The donors that the user has declared dead with `swapmeet forget`.
    forgotten: BTreeSet<Incarnation>,
}

/// How far surveys of the pool may back off: how long the pause between two surveys may grow.
#[derive(Clone, Copy)]
pub enum Urgency {
    /// Surveys may become rare, because donors' answers to the volume's heartbeats will report any
    /// change in the pool.
    Low,
    /// Surveys back off less, because swap is filling up, or because no donor answers that could
    /// report a change in the pool.
    High,
}

impl PoolView {
    /// The donors that answered the last survey of the pool in time. Each one's `free_bytes` is
    /// what it reported then, less the slabs that it has granted to this volume since. It is 0 if a
    /// grant by that donor has failed since.
    pub fn donors(&self) -> &[DonorInfo] {
        &self.donors
    }

    /// True if the last survey of the pool began at `time` or later.
    pub fn was_surveyed_since(&self, time: Instant) -> bool {
        self.as_of >= Some(time)
    }

    /// True if the last survey of the pool began after the volume came to need something from the
    /// pool, or if the volume needs nothing.
    pub fn is_fresh(&self) -> bool {
        self.as_of >= self.needy_since
    }

    /// True if the volume needs something from the pool, and the last survey began after that.
    pub fn has_fresh_survey(&self) -> bool {
        self.needy_since.is_some() && self.is_fresh()
    }

    /// True if `donor` answered the last survey of the pool in time.
    pub fn has(&self, donor: &Identity) -> bool {
        self.donors.iter().any(|it| it.identity == *donor)
    }

    /// True if the user has declared `donor` dead.
    pub fn is_forgotten(&self, donor: Incarnation) -> bool {
        self.forgotten.contains(&donor)
    }

    /// True if `donor` is neither declared dead (`swapmeet forget`) nor being passed over.
    pub fn admits(&self, donor: Incarnation, now: Instant) -> bool {
        !self.is_forgotten(donor) && self.excluded.get(&donor).is_none_or(|&until| now >= until)
    }

    /// Stores the `donors` that have answered a survey of the pool, for a volume whose slabs have
    /// `slab_bytes`.
    pub fn surveyed(&mut self, donors: Vec<DonorInfo>, slab_bytes: u64, now: Instant) {
        for donor in &donors {
            match donor.free_bytes >= slab_bytes {
                true => self.with_room.insert(donor.identity.incarnation),
                false => self.with_room.remove(&donor.identity.incarnation),
            };
        }
        (self.donors, self.as_of) = (donors, self.surveying_since.take());
        self.surveyed_at = Some(now);
        self.fruitless_surveys = self.fruitless_surveys.saturating_add(1);
        self.excluded.retain(|_, until| now < *until);
    }

    /// Resets the pause between surveys of the pool to its shortest, because a survey may now find
    /// or decide something new.
    pub fn expect_change(&mut self) {
        self.fruitless_surveys = 0;
    }

    /// Learns which donors have room, from one donor's answer to a heartbeat and the adverts in
    /// that answer. A donor that gains room ends the back-off only once, so that a donor which the
    /// volume cannot use does not keep the surveys frequent.
    pub fn take_adverts(&mut self, info: &DonorInfo, slab_bytes: u64, now: Instant) {
        for advert in info.adverts.iter().chain([&info.advert()]) {
            let is_news = self.surveyed_at.is_some_and(|then| advert.age < now - then);
            if is_news
                && advert.free_bytes >= slab_bytes
                && self.with_room.len() < MAX_MEMBERS
                && self.with_room.insert(advert.donor.incarnation)
            {
                self.expect_change();
            }
        }
    }

    /// Records how many slabs need a copy now. A change of that number resets the pause between
    /// surveys of the pool to its shortest.
    pub fn count_needs(&mut self, needs: usize) {
        if std::mem::replace(&mut self.needs, needs) != needs {
            self.expect_change();
        }
    }

    /// Keeps `donor` from being chosen for new copies for the next `EXCLUSION`.
    pub fn exclude(&mut self, donor: Incarnation, now: Instant) {
        self.excluded.insert(donor, now + EXCLUSION);
    }

    /// Deducts `bytes` from the room of `donor`, which has just lent them.
    pub fn deduct(&mut self, donor: Incarnation, bytes: u64) {
        self.growth_room.deduct(bytes);
        self.lower_offer(donor, bytes);
    }

    fn lower_offer(&mut self, donor: Incarnation, bytes: u64) {
        let offers = self.donors.iter_mut().filter(|it| it.identity.incarnation == donor);
        offers.for_each(|offer| offer.free_bytes = offer.free_bytes.saturating_sub(bytes));
    }

    /// Counts `donor` as full until the next survey, because it has not granted a slab that it had
    /// advertised room for. If `refusal` shows a fault, this also excludes the donor for a while.
    pub fn offer_failed(&mut self, donor: Incarnation, refusal: Option<Refusal>, now: Instant) {
        self.lower_offer(donor, u64::MAX);
        if let Some(refusal @ (Refusal::Failed(_) | Refusal::Invalid)) = refusal {
            log::warn!("a donor has refused a new copy: {refusal}");
            self.exclude(donor, now);
        }
    }

    /// Records donors that the user has declared dead.
    pub fn forget(&mut self, dead: &[Incarnation]) {
        self.forgotten.extend(dead.iter().take(MAX_FORGOTTEN.saturating_sub(self.forgotten.len())));
    }

    /// The task for a survey of the pool, if one is due. Call this at every poll, and say whether
    /// the volume needs anything from the pool.
    pub fn survey(&mut self, is_needy: bool, urgency: Urgency, now: Instant) -> Option<Task> {
        self.needy_since = is_needy.then(|| self.needy_since.unwrap_or(now));
        if !is_needy {
            self.expect_change();
        }
        let is_due = self.surveyed_at.is_none_or(|then| now >= then + self.pause(urgency));
        if !is_needy && is_due {
            self.donors.clear();
            self.with_room.clear();
        }
        let is_wanted = is_needy && is_due && self.surveying_since.is_none();
        self.surveying_since = self.surveying_since.or(is_wanted.then_some(now));
        is_wanted.then_some(Task::Survey)
    }

    fn pause(&self, urgency: Urgency) -> Duration {
        let per_donor = Duration::from_millis(match urgency {
            Urgency::Low => 1000,
            Urgency::High => 250,
        });
        let longest = per_donor.saturating_mul(self.donors.len().try_into().unwrap_or(u32::MAX));
        let factor = BACKOFF_FACTOR.saturating_pow(self.fruitless_surveys.saturating_sub(1));
        SHORTEST_PAUSE.saturating_mul(factor).min(longest.clamp(SHORTEST_PAUSE, LONGEST_PAUSE))
    }
}
