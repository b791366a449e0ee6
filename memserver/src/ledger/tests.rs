//! The ledger's rules, tested on a host with no real memory or connections.

use std::cell::Cell;
use std::time::Duration;

use swapmeet_protocol::limits::MAX_SLABS;
use swapmeet_protocol::{Host, Layout, SlabCopy, Token};

use super::*;

const MIB: u64 = 1 << 20;
const HOUR: Duration = Duration::from_secs(3600);
const A: VolumeId = VolumeId([1; 16]);
const B: VolumeId = VolumeId([2; 16]);
const FIRST: SessionId = SessionId(1);
const SECOND: SessionId = SessionId(2);
const THIRD: SessionId = SessionId(3);
const DONE: Result<Reply, Refusal> = Ok(Reply::Done);

/// A host with this many spare bytes, whose gates only count how often they are fenced.
struct FakeHost(i64);

impl DonorHost for FakeHost {
    type Gate = Cell<u32>;
    type Slab = ();

    fn open_gate(&self) -> Result<Cell<u32>, Refusal> {
        Ok(Cell::new(0))
    }

    fn admit(_: &Cell<u32>, _: u16) -> Ticket {
        Ticket {
            token: Token::random(),
            rdma: Err(swapmeet_protocol::PeerText(String::new())),
            has_tcp: true,
        }
    }

    fn fence(gate: &Cell<u32>) {
        gate.update(|fences| fences + 1);
    }

    fn copy((): &(), (): &()) {}

    fn spare_bytes(&self) -> i64 {
        self.0
    }

    fn check_limit(&self, _: u64) -> Result<(), Refusal> {
        Ok(())
    }
}

impl Ledger<FakeHost> {
    /// A donor that lends 6 MiB. The first session has enlisted it in volume A with `record`, and
    /// the second has opened B.
    fn with(record: Record) -> Self {
        let mut ledger = Self::new(FakeHost(i64::MAX), identity(), 6 * MIB);
        assert_eq!(ledger.ask(FIRST, Request::Enlist(record)), DONE);
        assert_eq!(ledger.ask(SECOND, Request::Open(B)), DONE);
        ledger
    }

    fn ask(&mut self, session: SessionId, request: Request) -> Result<Reply, Refusal> {
        match self.handle(session, request)? {
            Step::Reply(reply) => Ok(*reply),
            Step::Lend(..) => self.finish_grant(session, Ok(((), RemoteAddr::default()))),
        }
    }

    fn lend(
        &mut self,
        volume: VolumeId,
        slab: u32,
        mib: u64,
        sequence: u64,
    ) -> Result<(), Refusal> {
        self.ask(
            THIRD,
            Request::Grant {
                volume,
                slab,
                bytes: mib * MIB,
                sequence: step(sequence),
                bid: Price::FIRM,
            },
        )
        .map(drop)
    }

    /// Sends `request`, and returns how often volume A has been fenced in all. `None` if refused.
    fn fences_after(&mut self, request: Request) -> Option<u32> {
        self.ask(FIRST, request).ok().and(self.gate(A).map(Cell::get))
    }
}

fn step(step: u64) -> Serial {
    Serial { claim: 0, step }
}

pub(crate) fn identity() -> Identity {
    let (name, address) = (Name::lossy("a"), ([127, 0, 0, 1], 1).into());
    Identity { zone: name.clone(), name, address, incarnation: Incarnation([0; 16]) }
}

/// The record of `db`, attached, with its first `slabs` on this donor.
pub(crate) fn record(sequence: u64, generation: u64, slabs: usize) -> Record {
    let host = Host { name: Name::lossy("node7"), machine_id: [0; 16], boot_id: [0; 16] };
    Record {
        volume: A,
        name: Name::lossy("db"),
        kind: Kind::Named,
        size_bytes: 16 * MIB,
        base_bytes: 16 * MIB,
        vacant: Vec::new(),
        layout: Layout::Mirrored { slab_bytes: 2 * MIB, copies: 1 },
        lease: Some(HOUR),
        sequence: step(sequence),
        generation: step(generation),
        zone: host.name.clone(),
        host: Some(host),
        acting_set: vec![0],
        donors: vec![identity()],
        slabs: vec![
            vec![SlabCopy { donor: 0, region: RemoteAddr::default(), is_current: true }];
            slabs
        ],
    }
}

/// The report of a donor that holds nothing.
pub(crate) fn idle_donor() -> DonorInfo {
    Ledger::new(FakeHost(i64::MAX), identity(), MIB).describe()
}

#[test]
fn slabs_that_were_granted_for_a_claim_that_never_came_end_with_the_lock() {
    let mut ledger = Ledger::with(record(0, 0, 1));
    ledger.lend(A, 0, 2, 0).unwrap();
    ledger.end_session(FIRST);
    ledger.ask(THIRD, Request::Lock(A)).unwrap();
    let (bytes, sequence, bid) = (2 * MIB, Serial::first(1), Price::FIRM);
    ledger.ask(THIRD, Request::Grant { volume: A, slab: 1, bytes, sequence, bid }).unwrap();
    ledger.end_session(SECOND);
    assert_eq!(ledger.held_bytes(), 4 * MIB);
    ledger.end_session(THIRD);
    assert_eq!(ledger.held_bytes(), 2 * MIB);
}

#[test]
fn only_a_command_that_stalls_after_its_fence_loses_the_lock() {
    let mut ledger = Ledger::with(record(0, 0, 1));
    ledger.lend(A, 0, 2, 0).unwrap();
    ledger.ask(FIRST, Request::Lock(A)).unwrap();
    ledger.pass(Duration::from_secs(20));
    assert_eq!(ledger.ask(THIRD, Request::Lock(A)), Err(Refusal::Busy));
    ledger.ask(FIRST, Request::Fence { volume: A, claim: 1, host: Name::lossy("b") }).unwrap();
    ledger.pass(Duration::from_secs(9));
    assert_eq!(ledger.ask(THIRD, Request::Lock(A)), Err(Refusal::Busy));
    ledger.pass(Duration::from_secs(1));
    assert!(ledger.ask(THIRD, Request::Lock(A)).is_ok());
    assert_eq!(ledger.ask(FIRST, Request::Lock(A)), Err(Refusal::Busy));
}

#[test]
fn slabs_that_are_still_being_made_count_against_the_limit_and_the_floor() {
    let mut ledger = Ledger::with(record(0, 0, 0));
    assert!(
        ledger
            .handle(
                FIRST,
                Request::Grant {
                    volume: A,
                    slab: 0,
                    bytes: 4 * MIB,
                    sequence: step(0),
                    bid: Price::FIRM
                }
            )
            .is_ok()
    );
    assert_eq!(ledger.lend(B, 0, 4, 0), Err(Refusal::Full { free_bytes: 2 * MIB }));
    ledger.donor_host.0 = (5 * MIB).cast_signed();
    assert_eq!(ledger.lend(B, 0, 2, 0), Err(Refusal::Full { free_bytes: MIB }));
    assert_eq!(ledger.finish_grant(FIRST, Err(Refusal::Busy)), Err(Refusal::Busy));
    assert_eq!(ledger.lend(B, 0, 4, 0), Ok(()));
    ledger.donor_host.0 = MIB.cast_signed();
    assert_eq!(ledger.lend(B, 1, 2, 0), Err(Refusal::Full { free_bytes: MIB }));
}

#[test]
fn requests_outside_the_limits_change_nothing() {
    let mut ledger = Ledger::with(record(0, 0, 0));
    ledger.lend(A, 0, 1, 0).unwrap();
    let grants =
        [(0, 2 * MIB), (1, 0), (1, 100), (1, u64::MAX), (MAX_SLABS, MIB)].map(|(slab, bytes)| {
            Request::Grant { volume: A, slab, bytes, sequence: step(0), bid: Price::FIRM }
        });
    let saves = [(1, 8), (0, 2000)].map(|(slab, bytes)| Request::SaveChecksums {
        volume: A,
        generation: step(0),
        slab,
        table: vec![0; bytes],
    });
    let connect = Request::Connect { volume: A, generation: step(0), queue: u16::MAX };
    let others = [Request::Open(A), Request::Store(record(u64::MAX, 1, 0)), connect];
    for request in grants.into_iter().chain(saves).chain(others) {
        assert_eq!(ledger.ask(THIRD, request), Err(Refusal::Invalid));
    }
    assert_eq!(ledger.held_bytes(), MIB);
}

#[test]
fn only_a_committed_volume_is_listed_and_outlasts_its_session() {
    let mut ledger = Ledger::with(record(0, 0, 0));
    assert_eq!(Vec::from_iter(ledger.listings().iter().map(|it| it.volume)), [A]);
    [FIRST, SECOND].into_iter().for_each(|session| ledger.end_session(session));
    assert_eq!([A, B].map(|volume| ledger.gate(volume).is_some()), [true, false]);
}

#[test]
fn a_drain_ends_with_a_new_limit_and_a_stop_does_not() {
    let mut ledger = Ledger::with(record(0, 0, 0));
    assert_eq!(ledger.ask(FIRST, Request::Drain), DONE);
    assert!(ledger.lend(A, 0, 1, 0).is_err());
    assert_eq!(ledger.ask(FIRST, Request::Lend(9 * MIB)), DONE);
    assert_eq!(ledger.lend(A, 0, 8, 0), Ok(()));
    ledger.stop();
    assert_eq!(ledger.ask(FIRST, Request::Lend(99 * MIB)), Err(Refusal::Stopping));
    assert_eq!((ledger.describe().free_bytes, ledger.held_bytes()), (0, 8 * MIB));
}

#[test]
fn a_name_and_a_lock_each_have_one_holder_until_its_session_ends() {
    let mut ledger = Ledger::with(record(0, 0, 0));
    assert_eq!(ledger.ask(THIRD, Request::Reserve(Name::lossy("db"))), Err(Refusal::NameTaken));
    for (holder, other) in [(FIRST, THIRD), (THIRD, FIRST)] {
        for request in [Request::Reserve(Name::lossy("new")), Request::Lock(A)] {
            assert!(ledger.ask(holder, request.clone()).is_ok());
            assert_eq!(ledger.ask(other, request), Err(Refusal::Busy));
        }
        ledger.end_session(holder);
    }
}

#[test]
fn a_writer_is_fenced_by_its_successors_and_stays_so_however_far_it_counts() {
    let mut ledger = Ledger::with(record(0, 0, 0));
    let connect = |generation| Request::Connect { volume: A, generation, queue: 0 };
    let fence = |claim| Request::Fence { volume: A, claim, host: Name::lossy("node8") };
    for (request, fences) in [
        (connect(step(0)), Some(0)),
        (Request::Store(record(2, 0, 0)), Some(0)),
        (Request::Store(record(2, 0, 0)), Some(0)),
        (Request::Store(record(1, 0, 0)), None),
        (connect(step(1)), Some(1)),
        (connect(step(0)), None),
        (Request::Store(Record { host: None, ..record(3, 1, 0) }), Some(2)),
        (fence(1), None),
        (Request::Lock(A), Some(2)),
        (fence(1), Some(3)),
        (fence(1), None),
        (connect(Serial::first(1)), Some(3)),
    ] {
        assert_eq!(ledger.fences_after(request.clone()), fences, "{request:?}");
    }
    let grant =
        Request::Grant { volume: A, slab: 0, bytes: MIB, sequence: step(99), bid: Price::FIRM };
    for request in [connect(step(99)), Request::Store(record(99, 99, 0)), grant] {
        assert_eq!(ledger.ask(THIRD, request), Err(Refusal::TakenOver(Name::lossy("node8"))));
    }
}

#[test]
fn a_deleted_volume_stays_so_for_whoever_has_heard() {
    let [mut told, mut away] = [(); 2].map(|()| Ledger::with(record(0, 0, 0)));
    assert_eq!(told.ask(FIRST, Request::Delete(A)), DONE);
    away.learn_deleted(told.learn_deleted(Vec::new()));
    for ledger in [&mut told, &mut away] {
        assert!(ledger.listings().is_empty());
        assert_eq!(ledger.ask(THIRD, Request::Enlist(record(1, 0, 0))), Err(Refusal::Deleted));
    }
    let many = (2..9000).map(|id: u128| VolumeId(id.to_le_bytes())).collect();
    assert_eq!(told.learn_deleted(many).len(), MAX_DELETED);
    assert_eq!(told.ask(THIRD, Request::Lock(A)), Err(Refusal::Deleted));
}

#[test]
fn an_acting_donor_keeps_the_record_even_with_no_slab() {
    for (acting_set, listings) in [(vec![0], 1), (Vec::new(), 0)] {
        let mut ledger = Ledger::with(Record { acting_set, ..record(0, 0, 0) });
        ledger.pass(HOUR);
        assert_eq!(ledger.listings().len(), listings);
    }
}

#[test]
fn a_record_frees_only_what_was_granted_before_it_however_late_either_comes() {
    let mut ledger = Ledger::with(record(0, 0, 0));
    [(0, 0), (1, 0), (2, 0), (2, 1)]
        .iter()
        .for_each(|&(slab, sequence)| ledger.lend(A, slab, 1, sequence).unwrap());
    assert_eq!(ledger.ask(FIRST, Request::Store(record(1, 0, 1))), DONE);
    assert_eq!((ledger.held_bytes(), ledger.take_freed().len()), (2 * MIB, 1));
    assert_eq!(ledger.lend(A, 1, 1, 0), Err(Refusal::Outdated));
    assert_eq!(
        ledger.ask(
            FIRST,
            Request::Store(Record {
                donors: Vec::new(),
                acting_set: Vec::new(),
                ..record(2, 0, 0)
            })
        ),
        DONE
    );
    assert!(ledger.listings().is_empty() && ledger.held_bytes() == 0);
    assert_eq!(ledger.ask(THIRD, Request::Enlist(record(0, 0, 0))), Err(Refusal::Outdated));
    assert_eq!(ledger.ask(THIRD, Request::Enlist(record(3, 0, 0))), DONE);
}

#[test]
fn swap_and_scratch_are_taken_only_after_their_lease_and_only_when_the_room_is_needed() {
    for kind in [Kind::Swap, Kind::Scratch] {
        let mut ledger = Ledger::with(Record { kind, ..record(0, 0, 0) });
        ledger.lend(A, 0, 4, 0).unwrap();
        ledger.pass(HOUR);
        assert!(
            ledger
                .ask(FIRST, Request::Renew { volume: A, generation: step(0), demand: None })
                .is_ok()
        );
        assert_eq!(ledger.ask(FIRST, Request::Reclaim(A)), Err(Refusal::Busy));
        ledger.pass(HOUR);
        assert!(ledger.lend(B, 0, 4, 0).is_err());
        ledger.pass(HOUR);
        ledger.lend(B, 0, 2, 0).unwrap();
        assert_eq!(ledger.held_bytes(), 6 * MIB);
        ledger.lend(B, 1, 2, 0).unwrap();
        assert!(ledger.gate(A).is_none());
    }
}

#[test]
fn only_swap_and_scratch_are_reclaimed_after_a_reboot() {
    for (kind, left_bytes) in [(Kind::Swap, 0), (Kind::Scratch, 0), (Kind::Named, 4 * MIB)] {
        let mut ledger = Ledger::with(Record { kind, ..record(0, 0, 0) });
        ledger.lend(A, 0, 4, 0).unwrap();
        ledger.pass(HOUR / 2);
        assert_eq!(ledger.ask(FIRST, Request::Reclaim(A)).is_ok(), left_bytes == 0);
        assert_eq!(ledger.held_bytes(), left_bytes);
    }
}

#[test]
fn a_named_volume_and_swap_without_a_lease_are_never_taken() {
    for record in [record(0, 0, 0), Record { kind: Kind::Swap, lease: None, ..record(0, 0, 0) }] {
        let mut ledger = Ledger::with(record);
        ledger.lend(A, 0, 4, 0).unwrap();
        ledger.stop();
        ledger.pass(1000 * HOUR);
        assert_eq!(ledger.held_bytes(), 4 * MIB);
    }
}

mod market {
    use swapmeet_allocator::MemoryPressure;
    use swapmeet_protocol::Demand;

    use super::*;

    const CHEAP: VolumeId = VolumeId([3; 16]);
    const DEAR: VolumeId = VolumeId([4; 16]);

    impl Ledger<FakeHost> {
        /// A full donor. The cheap cache has slabs 0 and 1, worth 4 and 2, and the dear one has
        /// slab 0, worth 10.
        fn with_caches() -> Self {
            let mut ledger = Self::with(record(0, 0, 0));
            for (cache, reserves) in [(CHEAP, &[2.0, 4.0][..]), (DEAR, &[10.0])] {
                ledger.trade_as(cache, &[]);
                (0..).zip(reserves).for_each(|(slab, _)| assert!(ledger.wins(cache, slab, 1e-9)));
                ledger.trade_as(cache, reserves);
            }
            ledger
        }

        /// Sends a `Trade` that keeps one slab for each of `reserves`. Returns the slabs that were
        /// lost.
        fn trade_as(&mut self, volume: VolumeId, reserves: &[f64]) -> Vec<u32> {
            let (acting_set, donors, lease) = Default::default();
            let like = record(0, 0, 0);
            let cache = Record { volume, kind: Kind::Cache, acting_set, donors, lease, ..like };
            let (kept, reserves) = (0..).zip(reserves.iter().map(|&it| Price::new(it))).unzip();
            match self.ask(THIRD, Request::Trade { cache, kept, reserves }) {
                Ok(Reply::Traded { lost, .. }) => lost,
                other => panic!("{other:?}"),
            }
        }

        fn wins(&mut self, volume: VolumeId, slab: u32, bid: f64) -> bool {
            let (bytes, sequence, bid) = (2 * MIB, step(0), Price::new(bid));
            self.ask(THIRD, Request::Grant { volume, slab, bytes, sequence, bid }).is_ok()
        }

        fn cache_slabs(&self) -> [u64; 2] {
            [CHEAP, DEAR].map(|cache| self.volumes[&cache].bytes() / (2 * MIB))
        }
    }

    #[test]
    fn a_bid_wins_the_cheapest_slab_only_by_a_clear_margin() {
        let mut ledger = Ledger::with_caches();
        let wins = [2.9, 3.1, 3.1]
            .map(|bid| ledger.wins(DEAR, 1 + u32::from(ledger.cache_slabs()[1] > 1), bid));
        assert_eq!((wins, ledger.cache_slabs()), ([false, true, false], [1, 2]));
        assert_eq!(ledger.trade_as(CHEAP, &[2.0, 4.0]), [1]);
    }

    #[test]
    fn a_firm_slab_displaces_the_cheapest_cache_and_no_cache_gets_it_back() {
        let mut ledger = Ledger::with_caches();
        assert_eq!((ledger.lend(A, 0, 4, 0), ledger.cache_slabs()), (Ok(()), [0, 1]));
        assert!(!ledger.wins(DEAR, 1, 1e9));
    }

    #[test]
    fn below_its_floor_a_donor_takes_caches_slabs_and_only_asks_for_firm_ones() {
        let mut ledger = Ledger::with_caches();
        ledger.lend(A, 0, 2, 0).unwrap();
        ledger.donor_host.0 = -1;
        ledger.pass(Duration::ZERO);
        assert_eq!(ledger.cache_slabs(), [0, 1]);
        ledger.pass(Duration::ZERO);
        let DonorInfo { held_bytes, excess_bytes, ask, .. } = ledger.describe();
        assert_eq!((held_bytes, excess_bytes, ask), (2 * MIB, 1, Price::FIRM));
    }

    #[test]
    fn a_host_that_refaults_outbids_only_the_caches_that_would_lose_less() {
        let (mut ledger, time) = (Ledger::with_caches(), Duration::from_secs(1));
        let pressure = MemoryPressure {
            time,
            refaults: 10_000,
            own_bytes: 256 * MIB,
            ..MemoryPressure::default()
        };
        (0..20).for_each(|_| ledger.observe(pressure));
        assert_eq!(ledger.cache_slabs(), [1, 1]);
    }

    #[test]
    fn room_that_swap_is_waiting_for_goes_to_no_lower_bid() {
        let mut ledger = Ledger::with(record(0, 0, 0));
        let demand = Some(Demand { bid: Price::new(5.0), bytes: 6 * MIB });
        ledger.ask(FIRST, Request::Renew { volume: A, generation: step(0), demand }).unwrap();
        assert_eq!([4.0, 6.0].map(|bid| ledger.wins(B, 0, bid)), [false, true]);
    }
}

#[test]
fn a_donor_offers_no_more_slabs_than_its_device_can_register() {
    let mut ledger = Ledger::with(record(0, 0, 0));
    ledger.set_max_regions(2);
    assert_eq!(ledger.describe().free_bytes, 4 * MIB);
    assert_eq!([ledger.lend(B, 0, 1, 0), ledger.lend(B, 1, 1, 0)], [Ok(()), Ok(())]);
    let donor = ledger.describe();
    assert_eq!((donor.free_bytes, donor.excess_bytes, donor.price), (0, 0, Price::FIRM));
    let refusal = ledger.lend(B, 2, 1, 0).unwrap_err().to_string();
    assert!(refusal.contains("only 2 slabs") && refusal.contains("max_mr"), "{refusal}");
    assert_eq!(ledger.ask(SECOND, Request::Release(B)), DONE);
    assert_eq!(ledger.describe().free_bytes, 4 * MIB);
}

#[test]
fn a_failed_registration_caps_a_donor_for_a_minute() {
    let mut ledger = Ledger::with(record(0, 0, 0));
    ledger.lend(B, 0, 2, 0).unwrap();
    ledger.note_failed_registration();
    ledger.pass(Duration::from_secs(59));
    assert_eq!(ledger.describe().free_bytes, 0);
    ledger.pass(Duration::from_secs(1));
    assert_eq!(ledger.lend(B, 1, 2, 0), Ok(()));
}
