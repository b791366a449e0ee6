//! Tests how the engine shares its tags and its turns. The simulator tests the rest of it.

use swapmeet_volume::StateFile;

use super::*;
use crate::codec::Codec;
use crate::log::Supply;
use crate::state::State;

/// An engine whose volume has no groups and no `--size`, so that no write has room, unless its page
/// is one repeated word.
fn engine_without_room(now: Instant) -> (Arc<Store>, PackedEngine, Buffers) {
    let spec = PackedSpec::miniature(0, 64, 2, Codec::None);
    let file = StateFile::create_with_words(None, State::word_count(&spec, 1), 2).unwrap();
    State::create(&file, spec, 1, [1; 32]);
    let store = Arc::new(Store::new(file, 1).unwrap());
    let engine = PackedEngine::new(store.clone(), 0, BUFFER_BYTES, None, now).unwrap();
    (store, engine, Buffers::new(DEPTH, BUFFER_BYTES).unwrap())
}

#[test]
fn a_write_gives_way_to_reads_for_one_turn() {
    let now = Instant::now();
    let (_, mut engine, mut buffers) = engine_without_room(now);
    engine.submit(0, Command { op: Op::Write, pages: 0..1 });
    let mut turn_with_a_read = || {
        engine.submit(1, Command { op: Op::Read, pages: 1..2 });
        let mut ended = Vec::new();
        let sleep = engine.turn(now, &mut buffers, &mut |action| match action {
            Action::Finish(tag, Ok(())) => ended.push(tag),
            _ => panic!("pages of zeros need no donor"),
        });
        (ended, sleep)
    };
    assert_eq!(turn_with_a_read(), (vec![1], Some(Duration::ZERO)));
    assert_eq!(turn_with_a_read(), (vec![0, 1], None));
}

#[test]
fn a_turn_writes_one_page_while_faults_are_expected() {
    let now = Instant::now();
    let (_, mut engine, mut buffers) = engine_without_room(now);
    let mut turns_for_16_pages = |are_faults_expected| {
        engine.expect_faults(are_faults_expected);
        engine.submit(0, Command { op: Op::Write, pages: 0..16 });
        let mut turns = 1;
        while engine.turn(now, &mut buffers, &mut |_| {}) == Some(Duration::ZERO) {
            turns += 1;
        }
        assert!(!engine.is_busy());
        turns
    };
    assert_eq!([true, false].map(&mut turns_for_16_pages), [16, 2]);
}

#[test]
fn writes_that_wait_for_doubtful_room_leave_tags_for_reads() {
    assert_eq!([false, true].map(refusals_as_room_runs_out), [[0, 4, 0, 28]; 2]);
}

/// How many writes are refused when room is expected, then twice doubtful, and then gone.
fn refusals_as_room_runs_out(are_faults_expected: bool) -> [usize; 4] {
    let now = Instant::now();
    let (store, mut engine, mut buffers) = engine_without_room(now);
    engine.expect_faults(are_faults_expected);
    for tag in 0..DEPTH {
        buffers.get_mut(tag)[0] = 1;
        engine.submit(tag, Command { op: Op::Write, pages: tag.into()..u64::from(tag) + 1 });
    }
    let mut refusals_with = |supply| {
        store.with_log(|log| log.supply = supply);
        let mut refusals = 0;
        let mut count = |action| {
            assert!(matches!(action, Action::Finish(_, Err(IoError::NoSpace))));
            refusals += 1;
        };
        let mut turns = (0..=DEPTH).map(|_| engine.turn(now, &mut buffers, &mut count));
        assert!(turns.any(|sleep| sleep != Some(Duration::ZERO)), "the queue never sleeps");
        refusals
    };
    [Supply::Open, Supply::Doubtful, Supply::Doubtful, Supply::Full].map(&mut refusals_with)
}
