use swapmeet_protocol::limits::MAX_SLABS;
use swapmeet_protocol::{Custody, Layout};

use super::*;

const MIB: u64 = 1 << 20;
const PLENTY: u64 = u64::MAX;
const A: VolumeId = VolumeId([1; 16]);
const B: VolumeId = VolumeId([2; 16]);
const FIRST: SessionId = SessionId(1);
const SECOND: SessionId = SessionId(2);
const THIRD: SessionId = SessionId(3);

/// The first session has made A, called `db`, and the second has only opened B.
fn ledger() -> Ledger<(), ()> {
    let mut ledger = Ledger::new(6 * MIB);
    ledger.open(FIRST, A, ()).unwrap();
    ledger.open(SECOND, B, ()).unwrap();
    assert!(ledger.store(FIRST, record(0, 0, None)).is_ok());
    ledger.get(A).unwrap().commit().unwrap();
    ledger
}

fn record(sequence: u64, generation: u64, host: Option<&str>) -> Record {
    let attached = host.map(|host| Custody::claim(Name::lossy(host)));
    Record {
        volume: A,
        name: Name::lossy("db"),
        kind: Kind::Named,
        size_bytes: 16 * MIB,
        layout: Layout::Mirrored { slab_bytes: 2 * MIB, copies: 1 },
        sequence,
        generation,
        custody: attached.unwrap_or(Custody::Detached { witnesses: Vec::new() }),
        donors: Vec::new(),
        slabs: Vec::new(),
    }
}

#[test]
fn slabs_that_are_still_being_made_count_against_the_limit() {
    let mut ledger = ledger();
    ledger.reserve(A, 0, 4 * MIB, PLENTY).unwrap();
    assert_eq!(ledger.reserve(B, 0, 4 * MIB, PLENTY), Err(Refusal::Full { free_bytes: 2 * MIB }));
    ledger.get(A).unwrap().settle(0, None).unwrap();
    ledger.reserve(B, 0, 4 * MIB, PLENTY).unwrap();
    ledger.release(B).unwrap();
    assert_eq!(ledger.held_bytes(), 0);
}

#[test]
fn a_host_that_is_short_lends_less_than_its_limit() {
    assert_eq!(ledger().reserve(A, 0, 2 * MIB, MIB), Err(Refusal::Full { free_bytes: MIB }));
}

#[test]
fn requests_outside_the_limits_change_nothing() {
    let mut ledger = ledger();
    ledger.reserve(A, 0, MIB, PLENTY).unwrap();
    for (slab, bytes) in [(0, MIB), (1, 0), (1, 100), (1, u64::MAX), (MAX_SLABS, MIB)] {
        assert_eq!(ledger.reserve(A, slab, bytes, PLENTY), Err(Refusal::Invalid));
    }
    assert_eq!(ledger.open(THIRD, A, ()), Err(Refusal::Invalid));
    assert_eq!(ledger.store(FIRST, record(u64::MAX, 1, None)), Err(Refusal::Invalid));
    for (slab, bytes) in [(1, 8), (0, 2000)] {
        let saved = ledger.get(A).unwrap().save_checksums(slab, vec![0; bytes]);
        assert_eq!(saved, Err(Refusal::Invalid));
    }
    assert_eq!(ledger.held_bytes(), MIB);
}

#[test]
fn only_a_committed_volume_is_listed_and_outlasts_its_session() {
    let mut ledger = ledger();
    assert_eq!(ledger.listings().iter().map(|it| it.volume).collect::<Vec<_>>(), [A]);
    assert_eq!([FIRST, SECOND].map(|session| ledger.end_session(session).len()), [0, 1]);
}

#[test]
fn a_stopping_donor_keeps_what_it_has_and_takes_no_more() {
    let mut ledger = ledger();
    ledger.stop();
    assert_eq!(ledger.reserve(A, 0, MIB, PLENTY), Err(Refusal::Stopping));
    assert_eq!((ledger.is_empty(), ledger.free_bytes(PLENTY)), (false, 0));
}

#[test]
fn a_name_and_a_lock_each_have_one_holder_until_its_session_ends() {
    let (mut ledger, name) = (ledger(), Name::lossy("new"));
    assert_eq!(ledger.reserve_name(THIRD, Name::lossy("db")), Err(Refusal::NameTaken));
    for (holder, rival) in [(FIRST, THIRD), (THIRD, FIRST)] {
        ledger.reserve_name(holder, name.clone()).unwrap();
        ledger.get(A).unwrap().lock(holder).unwrap();
        assert_eq!(ledger.reserve_name(rival, name.clone()), Err(Refusal::Busy));
        assert_eq!(ledger.get(A).unwrap().lock(rival), Err(Refusal::Busy));
        ledger.end_session(holder);
    }
}

#[test]
fn a_writer_is_fenced_by_its_detach_and_by_its_successor() {
    let mut ledger = ledger();
    assert_eq!(ledger.get(A).unwrap().admit(0), Err(Refusal::Outdated));
    assert!(ledger.store(FIRST, record(1, 1, Some("one"))).is_ok());
    assert_eq!(ledger.get(A).unwrap().admit(1), Ok(Fence::Needless));
    assert_eq!(ledger.store(FIRST, record(2, 1, Some("one"))), Ok((&(), Fence::Needless)));

    assert_eq!(ledger.store(FIRST, record(4, 1, None)), Ok((&(), Fence::Needed)));
    assert_eq!(ledger.store(FIRST, record(4, 1, None)), Ok((&(), Fence::Needless)));
    assert_eq!(ledger.store(FIRST, record(3, 1, Some("one"))), Err(Refusal::Outdated));
    assert_eq!(ledger.get(A).unwrap().admit(1), Err(Refusal::Outdated));

    assert_eq!(ledger.get(A).unwrap().admit(2), Ok(Fence::Needless));
    assert_eq!(ledger.get(A).unwrap().admit(3), Ok(Fence::Needed));
    assert_eq!(ledger.get(A).unwrap().admit(2), Err(Refusal::Outdated));
    assert_eq!(ledger.store(FIRST, record(5, 2, None)), Err(Refusal::Outdated));
}
