//! A cache's bidding: which donors it uses, what it bids there, and what it would lose with a slab.
//!
//! Once a second the cache *trades* with each donor. It says which slabs it keeps and what they are
//! worth, and learns the donor's price and which slabs the donor has taken back. Between trades it
//! bids for one slab at a time, at the cheapest donor. It does no I/O and reads no clock.
//!
//! ```text
//! Enlisting ──the first trade──▶ Serving ──idle, unreachable or failed──▶ Gone
//! ```
//!
//! A donor that is gone takes its slabs with it. Invariant: each slab number below `next_slab` is
//! either free, or held by exactly one serving donor, or the subject of one bid.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use swapmeet_allocator::Valuation;
use swapmeet_protocol::limits::{CACHE_SLAB_BYTES, MAX_RESERVES};
use swapmeet_protocol::{Advert, DonorInfo, Identity, Price, Record, Refusal, Reply};
use swapmeet_queue::DonorIndex;
use swapmeet_volume::{DonorTable, DonorTimeouts, Location, PendingRpc, Phase, RpcResult, Task};
use twox_hash::XxHash64;

use swapmeet_protocol::Request;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(8);
/// How long a donor may take over its first answer before another is tried too.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_millis(500);
/// How long the cache asks a donor for no slabs after that donor has failed it.
const EXCLUSION: Duration = Duration::from_secs(10);
const TIMEOUTS: DonorTimeouts =
    DonorTimeouts { unreachable: Duration::from_secs(6), idle: Duration::from_secs(3) };
const MAX_CANDIDATES: usize = 32;
/// At equal prices a cache uses this many donors, so that the death of one does not empty it.
const SPREAD: usize = 3;

/// A cache's decisions about its donors.
pub struct Tenant {
    record: Record,
    valuation: Valuation,
    /// The size up to which the cache takes slabs that cost nothing, with no sign yet that they
    /// help.
    speculative_slabs: u64,
    max_slabs: u64,
    donors: DonorTable,
    /// What the cache has on each donor, by [`DonorIndex`].
    holdings: Vec<Holding>,
    /// The slab numbers below `next_slab` that are not in use.
    free_slabs: BTreeSet<u32>,
    next_slab: u32,
    /// Donors that the cache does not use yet, the best last.
    candidates: Vec<Advert>,
    /// The donors that the cache does not ask for slabs, each with the time at which that ends.
    excluded: Vec<(Identity, Instant)>,
    /// When the pool may next be surveyed: every donor asked for its room and price. `None` while a
    /// survey is under way.
    next_survey: Option<Instant>,
    survey_pause: Duration,
    decisions: Vec<Decision>,
}

/// What the cache has on one donor.
#[derive(Clone)]
struct Holding {
    slabs: BTreeSet<u32>,
    /// The least bid that wins a slab on this donor, as far as is known.
    price: Price,
}

/// What a tenant has decided.
#[derive(Debug)]
pub enum Decision {
    /// The driver is to carry out this task.
    Task(Task),
    /// The cache now has the slab with this number.
    Gain(u32, Location),
    /// The cache no longer has the slab with this number.
    Lose(u32),
}

impl Tenant {
    /// The most donors that a cache uses at once.
    pub const MAX_DONORS: usize = 64;

    /// A tenant for the cache that `record` describes, with no slabs yet.
    pub fn new(record: Record, max_slabs: u64, now: Instant) -> Self {
        Self {
            record,
            valuation: Valuation::default(),
            speculative_slabs: 0,
            max_slabs,
            donors: DonorTable::new(Self::MAX_DONORS, TIMEOUTS),
            holdings: vec![
                Holding { slabs: BTreeSet::new(), price: Price::FIRM };
                Self::MAX_DONORS
            ],
            free_slabs: BTreeSet::new(),
            next_slab: 0,
            candidates: Vec::new(),
            excluded: Vec::new(),
            next_survey: Some(now),
            survey_pause: FIRST_RETRY,
            decisions: Vec::new(),
        }
    }

    /// Stores the latest estimate of what each further slab is worth.
    pub fn appraise(&mut self, valuation: Valuation) {
        self.valuation = valuation;
    }

    /// Tells the tenant how many `slabs` the cache has filled with pages. The tenant then keeps
    /// about a quarter more ready, if they cost nothing.
    pub fn filled(&mut self, slabs: u64) {
        self.speculative_slabs = slabs + (slabs / 4).clamp(8, 256);
    }

    /// What the cache would pay for one more slab.
    pub fn bid(&self) -> Price {
        let slabs = u64::from(self.next_slab) - self.free_slabs.len() as u64;
        let price = self.valuation.price_of(slabs + 1);
        let is_wanted =
            slabs < self.max_slabs && (price > Price::LEAST || slabs < self.speculative_slabs);
        if is_wanted { price } else { Price::ZERO }
    }

    /// Each donor that the cache uses, and how many slabs it has there.
    pub fn donors(&self) -> impl Iterator<Item = (DonorIndex, &Identity, usize)> {
        self.donors
            .listed()
            .map(|(donor, it)| (donor, it.identity(), self.holdings[donor.0].slabs.len()))
    }

    /// Decides what the cache should ask of donors now, and which slabs it has gained or lost. Call
    /// this after any news, and a few times a second.
    pub fn poll(&mut self, now: Instant) -> Vec<Decision> {
        self.drop_donors(now);
        self.add_a_donor(now);
        for donor in self.donors.indices() {
            let task = self.next_rpc(donor, now).and_then(|rpc| self.donors.ask(donor, rpc, now));
            self.decisions.extend(task.map(Decision::Task));
        }
        if self.donors.listed().next().is_none()
            && self.next_survey.take_if(|due| now >= *due).is_some()
        {
            self.decisions.push(Decision::Task(Task::Survey));
        }
        std::mem::take(&mut self.decisions)
    }

    /// Makes candidates of the `donors` that answered a [`Task::Survey`], and schedules the next
    /// survey.
    pub fn surveyed(&mut self, donors: &[DonorInfo], now: Instant) {
        self.next_survey = Some(now + self.survey_pause);
        self.survey_pause = LAST_RETRY.min(2 * self.survey_pause);
        self.set_candidates(donors.iter().map(DonorInfo::advert).collect());
    }

    /// Applies a donor's answer to a [`Task::Ask`]: its price and the slabs that it took back, or a
    /// granted slab. After any failure but a bid that was too low, the donor is passed over.
    pub fn answered(&mut self, donor: DonorIndex, answer: RpcResult, now: Instant) {
        let Some(entry) = self.donors.get_mut(donor) else { return };
        let holding = &mut self.holdings[donor.0];
        match (entry.end_rpc(&answer, now), answer) {
            (Some(PendingRpc::Renew), Ok(Reply::Traded { donor: info, lost }))
                if entry.is_listed() =>
            {
                entry.set_phase(Phase::Serving);
                entry.renewed(&info, false, now);
                holding.price = info.price;
                let lost =
                    Vec::from_iter(lost.into_iter().filter(|slab| holding.slabs.remove(slab)));
                self.decisions.extend(self.donors.connect(donor).map(Decision::Task));
                self.lose(lost);
                self.set_candidates(info.adverts);
                self.survey_pause = FIRST_RETRY;
            }
            (Some(PendingRpc::Grant(slab)), Ok(Reply::Granted(region))) if entry.is_listed() => {
                holding.slabs.insert(slab_number(slab));
                self.decisions.push(Decision::Gain(slab_number(slab), Location { donor, region }));
            }
            (rpc, answer) => {
                if let Some(PendingRpc::Grant(slab)) = rpc {
                    self.free_slabs.insert(slab_number(slab));
                }
                match answer {
                    Err(Some(Refusal::Outbid(price))) => holding.price = price,
                    _ => self.exclude(donor, now),
                }
            }
        }
    }

    /// Notes whether the queue has a connection to `donor`. A connection may break because it used
    /// a slab that the donor took back, so the cache then trades at once to find out.
    pub fn linked(&mut self, donor: DonorIndex, is_up: bool, now: Instant) {
        if let Some(entry) = self.donors.get_mut(donor) {
            if !is_up && entry.is_reachable() {
                entry.renew_now(now);
            }
            entry.set_reachable(is_up, now);
        }
    }

    /// Records that a [`Task::Disconnect`] has ended, so that the queue has no connection to
    /// `donor`.
    pub fn disconnected(&mut self, donor: DonorIndex) {
        self.donors.disconnected(donor);
    }

    pub(crate) fn table(&self) -> &DonorTable {
        &self.donors
    }

    pub(crate) fn check_invariants(&self) {
        self.donors.check_invariants();
        let mut numbers = Vec::from_iter(self.free_slabs.iter().copied());
        for (donor, entry) in self.donors.iter() {
            let slabs = &self.holdings[donor.0].slabs;
            assert!(
                slabs.is_empty() || entry.phase() == Phase::Serving,
                "{donor:?} has slabs and is not serving"
            );
            numbers.extend(slabs);
            if let Some(PendingRpc::Grant(slab)) = entry.pending() {
                numbers.push(slab_number(slab));
            }
        }
        numbers.sort_unstable();
        assert!(numbers.into_iter().eq(0..self.next_slab), "a slab number is lost or used twice");
    }

    fn next_rpc(&mut self, donor: DonorIndex, now: Instant) -> Option<(PendingRpc, Request)> {
        let entry = self.donors.get(donor).filter(|it| it.pending().is_none() && it.is_listed())?;
        let Holding { slabs, price } = &self.holdings[donor.0];
        if entry.is_due_for_renewal(now) {
            let (kept, reserves) = (slabs.iter().copied().collect(), self.reserves(donor));
            return Some((
                PendingRpc::Renew,
                Request::Trade { cache: self.record.clone(), kept, reserves },
            ));
        }
        let bid = self.bid();
        let is_cheapest = || {
            self.donors.listed().all(|(other, it)| {
                !it.is_reachable() || self.holdings[other.0].price.with_margin() > *price
            })
        };
        if !entry.is_reachable() || bid < *price || !is_cheapest() {
            return None;
        }
        let slab = self.free_slabs.pop_first().unwrap_or_else(|| {
            self.next_slab += 1;
            self.next_slab - 1
        });
        let Record { volume, sequence, .. } = self.record;
        Some((
            PendingRpc::Grant(slab as usize),
            Request::Grant { volume, slab, bytes: CACHE_SLAB_BYTES, sequence, bid },
        ))
    }

    /// The prices at which `donor` may take its first few slabs back. The values of the cache's
    /// last slabs are dealt out to its donors in turn, so that no two of them count on the same
    /// cheap one.
    fn reserves(&self, donor: DonorIndex) -> Vec<Price> {
        let held = Vec::from_iter(self.donors().map(|(donor, _, slabs)| (donor, slabs)));
        let mut size = held.iter().map(|&(_, slabs)| slabs as u64).sum::<u64>();
        let mut reserves = Vec::new();
        for round in 0..self.holdings[donor.0].slabs.len().min(MAX_RESERVES) {
            for &(other, _) in held.iter().filter(|&&(_, slabs)| slabs > round) {
                reserves.extend((other == donor).then(|| self.valuation.price_of(size)));
                size -= 1;
            }
        }
        reserves
    }

    fn add_a_donor(&mut self, now: Instant) {
        let (used, bid) = (self.donors.listed().count(), self.bid());
        let awaits_first_answer = self.donors.listed().any(|(_, entry)| {
            !entry.is_connected() && entry.unused_for(now) < FIRST_ANSWER_TIMEOUT
        });
        let prices = self.donors.listed().map(|(donor, _)| self.holdings[donor.0].price);
        let least = prices.min().unwrap_or(Price::FIRM);
        let is_better = |other: &mut Advert| {
            let is_cheaper = least > bid || other.price.with_margin() < least;
            used == 0 || other.price <= bid && (is_cheaper || used < SPREAD && other.price <= least)
        };
        if !awaits_first_answer
            && let Some(donor) = self.donors.free_index()
            && let Some(advert) = self.candidates.pop_if(is_better)
        {
            self.donors.insert(donor, advert.donor, Phase::Enlisting, now);
            self.holdings[donor.0].price = advert.price;
        }
    }

    fn drop_donors(&mut self, now: Instant) {
        self.excluded.retain(|(_, until)| now < *until);
        self.donors.remove(|_| true);
        for donor in self.donors.indices() {
            let Some(entry) = self.donors.get(donor) else { continue };
            let is_unused = self.holdings[donor.0].slabs.is_empty()
                && entry.pending().is_none()
                && entry.is_reachable()
                && entry.is_idle(now);
            if entry.is_away(now) {
                self.exclude(donor, now);
            // The last donor is kept, because its answers carry the other donors' prices.
            } else if is_unused && self.donors.listed().count() > 1 {
                self.drop_donor(donor);
            }
        }
    }

    fn exclude(&mut self, donor: DonorIndex, now: Instant) {
        let entry = self.donors.get(donor).filter(|entry| entry.is_listed());
        self.excluded.extend(entry.map(|entry| (entry.identity().clone(), now + EXCLUSION)));
        self.drop_donor(donor);
    }

    fn drop_donor(&mut self, donor: DonorIndex) {
        let Some(entry) = self.donors.get_mut(donor).filter(|it| it.is_listed()) else { return };
        entry.set_phase(Phase::Gone);
        let slabs = std::mem::take(&mut self.holdings[donor.0].slabs);
        self.lose(slabs);
        self.decisions.extend(self.donors.disconnect(donor).map(Decision::Task));
    }

    fn lose(&mut self, slabs: impl IntoIterator<Item = u32>) {
        for slab in slabs {
            self.free_slabs.insert(slab);
            self.decisions.push(Decision::Lose(slab));
        }
    }

    fn set_candidates(&mut self, mut adverts: Vec<Advert>) {
        let known = self.donors.iter().map(|(_, entry)| entry.identity());
        let known = Vec::from_iter(known.chain(self.excluded.iter().map(|(donor, _)| donor)));
        adverts.retain(|advert| !known.contains(&&advert.donor));
        // Each cache has its own order among equal prices, so that caches spread over the pool.
        let seed = XxHash64::oneshot(0, &self.record.volume.0);
        adverts.sort_by_key(|it| {
            Reverse((it.price, XxHash64::oneshot(seed, &it.donor.incarnation.0)))
        });
        self.candidates = adverts.split_off(adverts.len().saturating_sub(MAX_CANDIDATES));
    }
}

fn slab_number(slab: usize) -> u32 {
    slab.try_into().unwrap_or(u32::MAX)
}
