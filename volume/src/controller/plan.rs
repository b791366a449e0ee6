//! Which slabs need a new copy and where it goes, and which copies have served their turn.
//!
//! Repair and moving are one thing. A copy is *sound* unless its donor is away or wants it back, and
//! a slab with too few sound copies gets another. An unsound one is dropped only after that.

use std::time::Instant;

use swapmeet_allocator::{Offer, place_copy};
use swapmeet_protocol::{DonorInfo, Duty, Kind, Price};
use swapmeet_queue::DonorIndex;

use super::MirrorController;
use super::acting_set::RecordBlocker;
use super::market::Urgency;
use super::seat::{DonorEntry, PendingRpc, Phase};
use crate::driver::Task;
use crate::map::{Copies, CopySet, Provisioning};

/// Each donor is asked for one slab at a time, so there is no need to look further ahead.
const MAX_WISHES: usize = 16;

/// A donor that could take a slab.
pub(super) struct Candidate {
    /// Its place in the market.
    place: usize,
    pub(super) offer: Offer,
    pub(super) seat: Option<DonorIndex>,
}

/// A slab that lacks a sound copy.
struct Need {
    slab: usize,
    copies: Copies,
    sound: CopySet,
    /// The copies that their donors have asked for back.
    leaving: CopySet,
    /// The donor that a copy is leaving, if only for its price.
    dear: Option<DonorIndex>,
}

impl MirrorController {
    /// Returns the slab that each of some donors should be asked for.
    pub(super) fn plan(&mut self, now: Instant) -> Vec<(DonorIndex, usize)> {
        let mut excess: Vec<_> =
            self.seats.iter().map(|it| it.as_ref().map_or(0, |it| it.excess_slabs)).collect();
        let is_urgent = self.seated().any(|(_, it)| it.excess_slabs > 0 && it.ask == Price::FIRM);
        self.map.flags.set_repair_urgent(is_urgent);
        let has_credit = self.review_moves();
        self.market.busy_slabs = 0;
        let slabs = 0..self.map.geometry.slabs();
        let mut needs: Vec<_> =
            slabs.filter_map(|slab| self.review(slab, &mut excess, now)).collect();
        // Room goes first to the data that is most at risk, and then to slabs that have none to lose.
        needs.sort_by_key(|Need { copies, .. }| {
            (
                copies.provisioning == Provisioning::Wanted,
                copies.current.is_empty(),
                self.map.usable(copies).len(),
            )
        });
        self.market.count_needs(needs.len());
        self.dismiss_the_needless(now);

        // A donor that does not answer may have been forgotten, and then others know.
        let is_needy = has_credit
            || !needs.is_empty()
            || self.seated().any(|(_, it)| it.is_listed() && it.is_away(now));
        let gets_news = self.seated().any(|(donor, _)| self.answers(donor, now));
        let urgency = if gets_news && self.demand.is_none() { Urgency::Low } else { Urgency::High };
        self.tasks.extend(self.market.wants_survey(is_needy, urgency, now).then_some(Task::Survey));
        // With no witness there can be no record, and so no donor could be taken on.
        let is_orphaned = self.record_blocker(now) == Some(RecordBlocker::Orphaned);
        let offers = if is_orphaned { Vec::new() } else { self.offers(now) };
        let (mut wishes, mut homeless) = (Vec::new(), Vec::new());
        let is_informed = self.market.is_informed();
        if self.demand.is_none()
            || !self.can_grow(&offers, is_informed && self.market_is_whole(now))
        {
            needs.retain(|need| need.copies.provisioning == Provisioning::Offered);
        }
        for need in needs {
            match self.choose(&need, &offers).and_then(|donor| self.seat_for(donor, now)) {
                Some(donor) => wishes.push((donor, need.slab)),
                None if need.dear.is_some() => _ = self.moves.remove(&need.slab),
                None => homeless
                    .extend((need.copies.provisioning == Provisioning::Offered).then_some(need)),
            }
            if wishes.len() == MAX_WISHES {
                break;
            }
        }
        self.start_moves(&offers);
        self.market.homeless = if is_informed { homeless.len() as u64 } else { 0 };
        let asked_back =
            homeless.iter().filter(|_| is_informed).flat_map(|it| it.copies.each(it.leaving));
        self.market.waiting_donors = asked_back.map(|(_, copy)| copy.donor).collect();
        // A stopping donor is let go only on the word of a survey that is later than its stop.
        let awaits_survey = self.seated().any(|(_, seat)| matches!(seat.duty, Some((Duty::Stopping, since)) if self.market.as_of < Some(since)));
        self.market.is_at_rest = is_informed
            && (homeless.is_empty() || !awaits_survey)
            && wishes.is_empty()
            && self.market.busy_slabs == 0;
        homeless.iter().for_each(|need| self.let_a_donor_stop(need));
        wishes
    }

    /// Drops what the slab no longer needs. `excess` counts down what each donor wants back.
    fn review(&mut self, number: usize, excess: &mut [u64], now: Instant) -> Option<Need> {
        let (map, wanted) = (self.map.clone(), u64::from(self.map.geometry.copies()));
        let (slab, copies) = (map.slab(number), map.slab(number).copies());
        let with = |is_so: &dyn Fn(&DonorEntry) -> bool| {
            copies.on(|it| self.seats[it.0].as_ref().is_some_and(is_so))
        };
        let (away, mut leaving) = (with(&|seat| seat.is_away(now)), with(&DonorEntry::is_leaving));
        for (copy, location) in copies.each(copies.current) {
            if let Some(left) = excess[location.donor.0].checked_sub(1) {
                (excess[location.donor.0], leaving) = (left, leaving | copy);
            }
        }
        let is_enough = (copies.current - away - leaving).len() >= wanted;
        let dear = self.moves.get(&number).copied().filter(|_| is_enough);
        leaving = leaving | copies.on(|it| Some(it) == dear);
        let (usable, sound) = (map.usable(&copies), copies.current - away - leaving);
        if copies.provisioning == Provisioning::Vacant {
            slab.drop_unoffered(CopySet::ALL);
        } else if copies.provisioning == Provisioning::Wanted && !away.is_empty() {
            // It has no data, and could get no other copy while its only one is out of reach.
            slab.drop_unoffered(away);
            self.market.busy_slabs += 1;
        } else if !copies.rebuilding.is_empty() {
            let is_in_vain =
                sound.len() >= wanted || !(copies.rebuilding & (away | leaving)).is_empty();
            if is_in_vain {
                slab.cancel_rebuild();
            }
            self.market.busy_slabs += 1;
        } else if copies.current.len() > wanted {
            let worst = (copies.current & away)
                .or(copies.current - usable)
                .or(leaving)
                .or(copies.current)
                .first();
            let witnessed = self.witnessed(&copies);
            // A new copy's donor is about to be a witness. Waiting for that keeps the volume healthy.
            let is_early =
                !((usable - worst - witnessed) & copies.on(|it| self.answers(it, now))).is_empty();
            if !is_early && slab.drop_surplus(worst, wanted, witnessed) {
                let seats = copies.each(worst).map(|(_, copy)| copy.donor.0);
                seats.for_each(|it| {
                    self.seats[it]
                        .iter_mut()
                        .for_each(|it| it.excess_slabs = it.excess_slabs.saturating_sub(1))
                });
            }
            self.market.busy_slabs += 1;
        } else if self
            .seated()
            .any(|(_, seat)| seat.is_granting(number) && !seat.is_unresponsive(now))
        {
            self.market.busy_slabs += 1;
        } else if sound.len() < wanted && !map.is_stranded(&copies) {
            return Some(Need { slab: number, copies, sound, leaving, dear });
        }
        None
    }

    /// A stopping donor's copy that cannot move is dropped, if another is in reach. One controller
    /// decides for all of a slab's donors, so they cannot each count on the other.
    fn let_a_donor_stop(&self, Need { slab, copies, .. }: &Need) {
        let is_stopping =
            |donor: DonorIndex| match self.seats[donor.0].as_ref().and_then(|seat| seat.duty) {
                Some((Duty::Stopping, since)) => self.market.as_of >= Some(since),
                _ => false,
            };
        let stopping = copies.each(copies.current & copies.on(is_stopping));
        if let Some((copy, _)) = stopping.min_by_key(|(_, copy)| copy.donor) {
            // A link can seem up for seconds after its donor has died, and the survey is more recent.
            let has_answered = |donor: DonorIndex| {
                self.seats[donor.0].as_ref().is_some_and(|seat| self.market.has(&seat.identity))
            };
            let others = self.map.usable(copies) & copies.on(has_answered) & self.witnessed(copies);
            self.map.slab(*slab).drop_for_stopping_donor(copy, others);
        }
    }

    fn dismiss_the_needless(&mut self, now: Instant) {
        for (donor, held) in self.copies_held().into_iter().enumerate() {
            let Some(seat) = self.seats[donor].as_mut().filter(|it| it.is_listed()) else {
                continue;
            };
            if held > 0 || matches!(seat.errand, Some(PendingRpc::Grant { .. })) {
                seat.last_used = now;
            } else if seat.is_needless(now) && !seat.is_in_overlap {
                if seat.is_away(now) && seat.duty.is_some() {
                    self.market.shun(seat.identity.incarnation, now);
                }
                self.dismiss(DonorIndex(donor));
            }
        }
    }

    /// A survey leaves out a donor that is slow to answer, which says nothing about its room.
    fn market_is_whole(&self, now: Instant) -> bool {
        let mut seats = self.seated().filter(|(_, seat)| seat.is_listed() && !seat.is_away(now));
        seats.all(|(_, seat)| self.market.has(&seat.identity))
    }

    fn offers(&self, now: Instant) -> Vec<Candidate> {
        let offer = |(place, donor): (usize, &DonorInfo)| {
            let identity = &donor.identity;
            let seat =
                self.seated().find(|(_, seat)| seat.identity.incarnation == identity.incarnation);
            let offer = Offer::of(donor, self.map.geometry.slab_bytes(), &self.record.zone);
            let is_fit = offer.free_slabs > 0
                && !(offer.is_last_resort && self.record.kind == Kind::Swap)
                && self.market.admits(identity.incarnation, now)
                && seat.is_none_or(|(_, it)| {
                    it.is_listed() && !it.is_leaving() && !it.is_unresponsive(now)
                });
            is_fit.then_some(Candidate { place, offer, seat: seat.map(|(donor, _)| donor) })
        };
        self.market.donors.iter().enumerate().filter_map(offer).collect()
    }

    fn choose(&self, need: &Need, offers: &[Candidate]) -> Option<usize> {
        let seats =
            need.copies.each(need.sound).filter_map(|(_, copy)| self.seats[copy.donor.0].as_ref());
        let zones: Vec<_> = seats.map(|seat| &seat.identity.zone).collect();
        let others = offers.iter().filter(|it| {
            it.lacks(&need.copies)
                && need.dear.is_none_or(|from| self.is_better(&it.offer, from, &need.copies))
        });
        place_copy(others.map(|it| (it.place, &it.offer, it.seat.is_some())), &zones)
    }

    /// If no seat is free, it takes that of the donor that has been dismissed longest.
    pub(super) fn seat_for(&mut self, place: usize, now: Instant) -> Option<DonorIndex> {
        let identity = self.market.donors[place].identity.clone();
        if let Some((donor, _)) = self.seated().find(|(_, seat)| seat.identity == identity) {
            return Some(donor);
        }
        let rank = |(donor, seat): (usize, &Option<DonorEntry>)| match seat {
            None => Some((None, donor)),
            Some(it) => (!it.is_listed() && !it.is_connected && it.errand.is_none())
                .then_some((Some(it.last_used), donor)),
        };
        let (_, donor) = self.seats.iter().enumerate().filter_map(rank).min()?;
        log::info!("taking on donor {}", identity.name);
        self.seats[donor] =
            Some(DonorEntry::new(identity, Phase::Enlisting, self.record.sequence, now));
        self.is_outdated = true;
        Some(DonorIndex(donor))
    }
}

impl Candidate {
    /// Whether none of `copies` is on it.
    pub(super) fn lacks(&self, copies: &Copies) -> bool {
        copies.on(|donor| Some(donor) == self.seat).is_empty()
    }
}
