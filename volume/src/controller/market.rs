//! What the last survey found in the pool, and when the next is due.
//!
//! A survey connects to every donor. So while surveys change nothing they get rarer, down to about
//! one connection a second in a pool of any size. The next comes at once if there is a new need, or
//! if a donor's renewal brings word of new room.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use swapmeet_protocol::limits::MAX_MEMBERS;
use swapmeet_protocol::{DonorInfo, Identity, Incarnation, Refusal};
use swapmeet_queue::DonorIndex;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// Each survey that changes nothing makes the next pause so many times as long.
const BACKOFF_FACTOR: u32 = 8;
/// How long to pass over a donor that has room but is of no use.
const SHUN_FOR: Duration = Duration::from_secs(15);
const MAX_FORGOTTEN: usize = 1024;

/// What the pool has to offer, and how the search for room is going.
#[derive(Default)]
pub(super) struct PoolView {
    pub(super) donors: Vec<DonorInfo>,
    /// When the survey that found them began.
    pub(super) as_of: Option<Instant>,
    surveying_since: Option<Instant>,
    /// When the last one ended.
    surveyed_at: Option<Instant>,
    /// How many there have been since there was last a reason to expect a change.
    fruitless_surveys: u32,
    /// The donors that had room for a slab, by the last survey or by later word.
    roomy: BTreeSet<Incarnation>,
    /// How many slabs needed a copy at the last look.
    needs: usize,
    shunned: BTreeMap<Incarnation, Instant>,
    forgotten: BTreeSet<Incarnation>,
    needy_since: Option<Instant>,
    /// How many slabs are gaining or losing a copy.
    pub(super) busy_slabs: u64,
    /// How many need a copy that no donor has room for.
    pub(super) homeless: u64,
    /// The donors that have asked for some of those back.
    pub(super) waiting_donors: BTreeSet<DonorIndex>,
    pub(super) is_at_rest: bool,
    /// Whether there is some room for growth, but not enough.
    pub(super) is_too_small: bool,
}

/// How far surveys may back off.
#[derive(Clone, Copy)]
pub(super) enum Urgency {
    /// Renewals will bring word of any change.
    Low,
    /// Swap is filling up, or no donor answers that could bring word.
    High,
}

impl PoolView {
    pub(super) fn surveyed(&mut self, donors: Vec<DonorInfo>, slab_bytes: u64, now: Instant) {
        for donor in &donors {
            match donor.free_bytes >= slab_bytes {
                true => self.roomy.insert(donor.identity.incarnation),
                false => self.roomy.remove(&donor.identity.incarnation),
            };
        }
        (self.donors, self.as_of) = (donors, self.surveying_since.take());
        self.surveyed_at = Some(now);
        self.fruitless_surveys = self.fruitless_surveys.saturating_add(1);
        self.shunned.retain(|_, until| now < *until);
    }

    /// Ends the back-off, because a survey may now find or decide something new.
    pub(super) fn expect_change(&mut self) {
        self.fruitless_surveys = 0;
    }

    /// Takes in what a donor says of its own room and of others'. Each donor that gains room ends
    /// the back-off once, so that one which is of no use cannot keep surveys frequent.
    pub(super) fn hear(&mut self, info: &DonorInfo, slab_bytes: u64, now: Instant) {
        for advert in info.leads.iter().chain([&info.advert()]) {
            let is_news = self.surveyed_at.is_some_and(|then| advert.age < now - then);
            if is_news
                && advert.free_bytes >= slab_bytes
                && self.roomy.len() < MAX_MEMBERS
                && self.roomy.insert(advert.donor.incarnation)
            {
                self.expect_change();
            }
        }
    }

    /// So many slabs need a copy now.
    pub(super) fn count_needs(&mut self, needs: usize) {
        if std::mem::replace(&mut self.needs, needs) != needs {
            self.expect_change();
        }
    }

    /// Whether it has been surveyed since the need arose.
    pub(super) fn is_informed(&self) -> bool {
        self.as_of >= self.needy_since
    }

    /// Whether `donor` answered the last survey in time.
    pub(super) fn has(&self, donor: &Identity) -> bool {
        self.donors.iter().any(|it| it.identity == *donor)
    }

    pub(super) fn is_forgotten(&self, donor: Incarnation) -> bool {
        self.forgotten.contains(&donor)
    }

    /// Whether `donor` is neither forgotten nor being passed over.
    pub(super) fn admits(&self, donor: Incarnation, now: Instant) -> bool {
        !self.is_forgotten(donor) && self.shunned.get(&donor).is_none_or(|&until| now >= until)
    }

    pub(super) fn shun(&mut self, donor: Incarnation, now: Instant) {
        self.shunned.insert(donor, now + SHUN_FOR);
    }

    /// A donor has lent so much.
    pub(super) fn take(&mut self, donor: Incarnation, bytes: u64) {
        let offers = self.donors.iter_mut().filter(|it| it.identity.incarnation == donor);
        offers.for_each(|offer| offer.free_bytes = offer.free_bytes.saturating_sub(bytes));
    }

    /// A donor has not done what its offer promised.
    pub(super) fn rebuff(&mut self, donor: Incarnation, refusal: Option<Refusal>, now: Instant) {
        self.take(donor, u64::MAX);
        if let Some(refusal @ (Refusal::Failed(_) | Refusal::Invalid)) = refusal {
            log::warn!("a donor has refused a new copy: {refusal}");
            self.shun(donor, now);
        }
    }

    pub(super) fn forget(&mut self, dead: &[Incarnation]) {
        self.forgotten.extend(dead.iter().take(MAX_FORGOTTEN.saturating_sub(self.forgotten.len())));
    }

    pub(super) fn wants_survey(&mut self, is_needy: bool, urgency: Urgency, now: Instant) -> bool {
        self.needy_since = is_needy.then(|| self.needy_since.unwrap_or(now));
        if !is_needy {
            self.expect_change();
        }
        let is_due = self.surveyed_at.is_none_or(|then| now >= then + self.pause(urgency));
        if !is_needy && is_due {
            self.donors.clear();
            self.roomy.clear();
        }
        let is_wanted = is_needy && is_due && self.surveying_since.is_none();
        self.surveying_since = self.surveying_since.or(is_wanted.then_some(now));
        is_wanted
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
