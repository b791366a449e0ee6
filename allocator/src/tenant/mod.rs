//! A cache's dealings with donors: where it bids, and what it tells them that it would lose.
//!
//! It does no I/O and reads no clock. It is told what donors answer, and returns [`Move`]s.

mod seat;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use swapmeet_protocol::limits::{CACHE_SLAB_BYTES, MAX_RESERVES};
use swapmeet_protocol::{
    Advert, DonorInfo, Identity, Price, Record, Refusal, RemoteAddr, Reply, Request,
};
use twox_hash::XxHash64;

use self::seat::{Errand, Seat};
use crate::Valuation;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(8);
/// How long to pass over a donor that has failed it.
const SHUN_FOR: Duration = Duration::from_secs(10);
const MAX_LEADS: usize = 32;
/// Among equals it uses so many donors, so that the end of one does not empty it.
const SPREAD: usize = 3;

/// A cache's decisions about its donors.
pub struct Tenant {
    record: Record,
    valuation: Valuation,
    /// The size that it would take for nothing, with no sign yet that it will pay.
    appetite_slabs: u64,
    max_slabs: u64,
    seats: Vec<Option<Seat>>,
    /// The slab numbers below `next_slab` that are not in use.
    free_slabs: BTreeSet<u32>,
    next_slab: u32,
    /// Donors that it does not use yet, the best last.
    leads: Vec<Advert>,
    shunned: Vec<(Identity, Instant)>,
    /// When it may next survey the pool, unless it is doing so, and the pause after that.
    survey: (Option<Instant>, Duration),
    moves: Vec<Move>,
}

/// What a tenant wants done. Donors go by their seats.
#[derive(Debug)]
pub enum Move {
    /// Find the pool's donors, and call [`Tenant::surveyed`].
    Survey,
    /// Make a request, and call [`Tenant::answered`].
    Ask(usize, Identity, Box<Request>),
    /// Keep a data connection to it from now on, and call [`Tenant::linked`] as that changes.
    Connect(usize, Identity),
    /// Stop that, and call [`Tenant::disconnected`] when it has been halted.
    Disconnect(usize),
    /// The cache has this slab now.
    Gain(u32, usize, RemoteAddr),
    /// It has it no more.
    Lose(u32),
}

impl Tenant {
    /// The most donors that it uses at once.
    pub const SEATS: usize = 64;

    /// For the cache that `record` describes, which has no slabs yet.
    pub fn new(record: Record, max_slabs: u64, now: Instant) -> Self {
        Self {
            record,
            valuation: Valuation::default(),
            appetite_slabs: 0,
            max_slabs,
            seats: (0..Self::SEATS).map(|_| None).collect(),
            free_slabs: BTreeSet::new(),
            next_slab: 0,
            leads: Vec::new(),
            shunned: Vec::new(),
            survey: (Some(now), FIRST_RETRY),
            moves: Vec::new(),
        }
    }

    /// Takes the cache's latest measurements.
    pub fn appraise(&mut self, valuation: Valuation) {
        self.valuation = valuation;
    }

    /// The cache has filled so many slabs. It keeps some more ready where they cost nothing.
    pub fn filled(&mut self, slabs: u64) {
        self.appetite_slabs = slabs + (slabs / 4).clamp(8, 256);
    }

    /// What it would pay for one more slab.
    pub fn bid(&self) -> Price {
        self.bid_at(u64::from(self.next_slab) - self.free_slabs.len() as u64)
    }

    /// Each donor that it uses, with its seat and the number of its slabs.
    pub fn donors(&self) -> impl Iterator<Item = (usize, &Identity, usize)> {
        self.open().map(|(seat, donor)| (seat, &donor.identity, donor.slabs.len()))
    }

    /// Decides what is to be done now. Call it after any news, and a few times a second.
    pub fn poll(&mut self, now: Instant) -> Vec<Move> {
        self.close_seats(now);
        self.open_a_seat(now);
        for seat in 0..Self::SEATS {
            if let Some((errand, request)) = self.errand_for(seat, now)
                && let Some(donor) = &mut self.seats[seat]
            {
                donor.errand = Some(errand);
                self.moves.push(Move::Ask(seat, donor.identity.clone(), request.into()));
            }
        }
        if self.open().next().is_none() && self.survey.0.take_if(|due| now >= *due).is_some() {
            self.moves.push(Move::Survey);
        }
        std::mem::take(&mut self.moves)
    }

    /// The outcome of a [`Move::Survey`].
    pub fn surveyed(&mut self, donors: &[DonorInfo], now: Instant) {
        self.survey = (Some(now + self.survey.1), LAST_RETRY.min(2 * self.survey.1));
        self.take_leads(donors.iter().map(DonorInfo::advert).collect());
    }

    /// The outcome of a [`Move::Ask`]. A donor that did not answer has no refusal.
    pub fn answered(&mut self, seat: usize, answer: Result<Reply, Option<Refusal>>, now: Instant) {
        let Some(donor) = &mut self.seats[seat] else { return };
        match (donor.errand.take(), answer) {
            (Some(Errand::Trade), Ok(Reply::Traded { donor: info, lost })) if !donor.is_closing => {
                if donor.traded(info.price, now) {
                    self.moves.push(Move::Connect(seat, donor.identity.clone()));
                }
                let lost = Vec::from_iter(lost.into_iter().filter(|slab| donor.slabs.remove(slab)));
                self.lose(lost);
                self.take_leads(info.leads);
                self.survey.1 = FIRST_RETRY;
            }
            (Some(Errand::Bid(slab)), Ok(Reply::Granted(region))) if !donor.is_closing => {
                donor.slabs.insert(slab);
                self.moves.push(Move::Gain(slab, seat, region));
            }
            (errand, answer) => {
                if let Some(Errand::Bid(slab)) = errand {
                    self.free_slabs.insert(slab);
                }
                match answer {
                    Err(Some(Refusal::Outbid(price))) => donor.price = price,
                    _ => self.shun(seat, now),
                }
            }
        }
    }

    /// Whether the data connection to a donor is up. One that has just broken may have met a slab
    /// that was taken away.
    pub fn linked(&mut self, seat: usize, is_up: bool, now: Instant) {
        self.seats[seat].iter_mut().for_each(|donor| donor.linked(is_up, now));
    }

    /// The outcome of a [`Move::Disconnect`].
    pub fn disconnected(&mut self, seat: usize) {
        self.seats[seat].iter_mut().for_each(|donor| donor.is_connected = false);
    }

    fn bid_at(&self, slabs: u64) -> Price {
        let price = self.valuation.price_of(slabs + 1);
        let is_wanted =
            slabs < self.max_slabs && (price > Price::LEAST || slabs < self.appetite_slabs);
        if is_wanted { price } else { Price::ZERO }
    }

    fn open(&self) -> impl Iterator<Item = (usize, &Seat)> {
        let taken =
            self.seats.iter().enumerate().filter_map(|(seat, it)| Some((seat, it.as_ref()?)));
        taken.filter(|(_, donor)| !donor.is_closing)
    }

    fn errand_for(&mut self, seat: usize, now: Instant) -> Option<(Errand, Request)> {
        let donor = self.seats[seat].as_ref().filter(|it| it.errand.is_none() && !it.is_closing)?;
        if donor.is_due_to_trade(now) {
            let (kept, reserves) = (donor.slabs.iter().copied().collect(), self.reserves(seat));
            return Some((
                Errand::Trade,
                Request::Trade { cache: self.record.clone(), kept, reserves },
            ));
        }
        let bid = self.bid();
        let is_cheapest =
            || self.open().all(|(_, it)| !it.is_linked() || it.price.with_margin() > donor.price);
        if !donor.is_linked() || bid < donor.price || !is_cheapest() {
            return None;
        }
        let slab = self.free_slabs.pop_first().unwrap_or_else(|| {
            self.next_slab += 1;
            self.next_slab - 1
        });
        let Record { volume, sequence, .. } = self.record;
        Some((
            Errand::Bid(slab),
            Request::Grant { volume, slab, bytes: CACHE_SLAB_BYTES, sequence, bid },
        ))
    }

    /// The prices of its last slabs are dealt out in turn, so no two donors sell the same one.
    fn reserves(&self, seat: usize) -> Vec<Price> {
        let held = Vec::from_iter(self.open().map(|(seat, donor)| (seat, donor.slabs.len())));
        let mut size = held.iter().map(|it| it.1 as u64).sum::<u64>();
        let rounds = self.seats[seat].as_ref().map_or(0, |it| it.slabs.len().min(MAX_RESERVES));
        let mut reserves = Vec::new();
        for round in 0..rounds {
            for &(other, _) in held.iter().filter(|it| it.1 > round) {
                reserves.extend((other == seat).then(|| self.valuation.price_of(size)));
                size -= 1;
            }
        }
        reserves
    }

    fn open_a_seat(&mut self, now: Instant) {
        let (taken, bid) = (self.open().count(), self.bid());
        let is_opening = self.open().any(|(_, it)| !it.is_connected && it.is_new(now));
        let least = self.open().map(|(_, donor)| donor.price).min().unwrap_or(Price::FIRM);
        let is_better = |lead: &mut Advert| {
            let is_cheaper = least > bid || lead.price.with_margin() < least;
            taken == 0 || lead.price <= bid && (is_cheaper || taken < SPREAD && lead.price <= least)
        };
        if !is_opening
            && let Some(place) = self.seats.iter_mut().find(|place| place.is_none())
            && let Some(lead) = self.leads.pop_if(is_better)
        {
            *place = Some(Seat::new(lead, now));
        }
    }

    fn close_seats(&mut self, now: Instant) {
        self.shunned.retain(|(_, until)| now < *until);
        for seat in 0..Self::SEATS {
            self.seats[seat].take_if(|it| it.is_closing && !it.is_connected && it.errand.is_none());
            match &self.seats[seat] {
                Some(donor) if donor.is_away(now) => self.shun(seat, now),
                // It keeps the last, to hear of others by.
                Some(donor) if donor.is_needless(now) && self.open().count() > 1 => {
                    self.close(seat)
                }
                _ => {}
            }
        }
    }

    fn shun(&mut self, seat: usize, now: Instant) {
        let donor = self.seats[seat].as_ref().filter(|donor| !donor.is_closing);
        self.shunned.extend(donor.map(|donor| (donor.identity.clone(), now + SHUN_FOR)));
        self.close(seat);
    }

    fn close(&mut self, seat: usize) {
        let Some(donor) = self.seats[seat].as_mut().filter(|it| !it.is_closing) else { return };
        donor.is_closing = true;
        let (slabs, is_connected) = (std::mem::take(&mut donor.slabs), donor.is_connected);
        self.lose(slabs);
        self.moves.extend(is_connected.then_some(Move::Disconnect(seat)));
    }

    fn lose(&mut self, slabs: impl IntoIterator<Item = u32>) {
        for slab in slabs {
            self.free_slabs.insert(slab);
            self.moves.push(Move::Lose(slab));
        }
    }

    fn take_leads(&mut self, mut leads: Vec<Advert>) {
        let known = self.seats.iter().flatten().map(|it| &it.identity);
        let known = Vec::from_iter(known.chain(self.shunned.iter().map(|it| &it.0)));
        leads.retain(|lead| !known.contains(&&lead.donor));
        // Among equals, each cache has an order of its own.
        let seed = XxHash64::oneshot(0, &self.record.volume.0);
        leads.sort_by_key(|it| {
            Reverse((it.price, XxHash64::oneshot(seed, &it.donor.incarnation.0)))
        });
        self.leads = leads.split_off(leads.len().saturating_sub(MAX_LEADS));
    }
}
