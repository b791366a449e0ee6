//! What the last survey found in the pool, and when the next is due.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use swapmeet_protocol::{DonorInfo, Identity, Incarnation, Refusal};

const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
/// How long to pass over a donor that has room but is of no use.
const SHUN_FOR: Duration = Duration::from_secs(15);
const MAX_FORGOTTEN: usize = 1024;

/// What the pool has to offer, and how the search for room is going.
#[derive(Default)]
pub(super) struct Market {
    pub(super) donors: Vec<DonorInfo>,
    /// When the survey that found them began.
    pub(super) as_of: Option<Instant>,
    surveying_since: Option<Instant>,
    next_survey: Option<Instant>,
    shunned: BTreeMap<Incarnation, Instant>,
    forgotten: BTreeSet<Incarnation>,
    needy_since: Option<Instant>,
    /// How many slabs are gaining or losing a copy.
    pub(super) busy_slabs: u64,
    /// How many need a copy that no donor has room for.
    pub(super) homeless: u64,
    pub(super) is_at_rest: bool,
    /// Whether there is some room for growth, but not enough.
    pub(super) is_too_small: bool,
}

impl Market {
    pub(super) fn surveyed(&mut self, donors: Vec<DonorInfo>, now: Instant) {
        (self.donors, self.as_of) = (donors, self.surveying_since.take());
        self.next_survey = Some(now + SURVEY_INTERVAL);
        self.shunned.retain(|_, until| now < *until);
    }

    /// Whether it has been surveyed since the need arose.
    pub(super) fn is_informed(&self) -> bool {
        self.as_of >= self.needy_since
    }

    /// Whether `donor` answered the last survey in time.
    pub(super) fn has(&self, donor: &Identity) -> bool {
        self.donors.iter().any(|it| it.identity == *donor)
    }

    /// Whether `donor` is neither forgotten nor being passed over.
    pub(super) fn admits(&self, donor: Incarnation, now: Instant) -> bool {
        !self.forgotten.contains(&donor)
            && self.shunned.get(&donor).is_none_or(|&until| now >= until)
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

    pub(super) fn wants_survey(&mut self, is_needy: bool, now: Instant) -> bool {
        self.needy_since = is_needy.then(|| self.needy_since.unwrap_or(now));
        let is_due = self.next_survey.is_none_or(|due| now >= due);
        if !is_needy && is_due {
            self.donors.clear();
        }
        let is_wanted = is_needy && is_due && self.surveying_since.is_none();
        self.surveying_since = self.surveying_since.or(is_wanted.then_some(now));
        is_wanted
    }
}
