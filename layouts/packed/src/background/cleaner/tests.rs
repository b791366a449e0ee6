//! Writers race the cleaner on real threads, which the simulator does not have.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use fastrand::Rng;
use swapmeet_volume::StateFile;

use super::*;
use crate::codec::Codec;
use crate::log::Found;
use crate::state::State;

const WRITERS: u16 = 2;
/// So few pages that their live strips always fit in the stage, and no donor is needed.
const PAGES_PER_WRITER: usize = 4;
const PAGES: u64 = WRITERS as u64 * PAGES_PER_WRITER as u64;
/// A race goes on until the cleaner has both won and lost this many moves.
const ENOUGH_MOVES: u32 = 30;
const MAX_MOVES: u32 = 1_000_000;

/// One way to move an object, whose bytes are given. It returns true if the move has won.
type Move = fn(&mut Mover, Object, &mut [u8], &Store) -> bool;

#[test]
fn a_move_never_undoes_a_concurrent_write() {
    for seed in 0..3 {
        let conditional: Move = |mover, object, bytes, store| {
            mover.move_object(object, bytes, store).expect("the stage has room")
        };
        assert_eq!(race(seed, conditional), Ok(()), "seed {seed}");
    }
}

#[test]
fn the_race_catches_a_move_that_is_not_conditional() {
    let unconditional: Move = |mover, object, bytes, store| {
        let body = object.open(&store.cipher, bytes).unwrap();
        mover.appender.append(store, object.page, body, None).unwrap()
    };
    assert_eq!(race(0, unconditional), Err("a write was undone"));
}

fn race(seed: u64, move_object: Move) -> Result<(), &'static str> {
    let spec = PackedSpec::miniature(PAGES, PAGES, 1, Codec::None);
    let file = StateFile::create_with_words(None, State::word_count(&spec, WRITERS), 1).unwrap();
    State::create(&file, spec, WRITERS, [7; 32]);
    let (store, is_over) = (&Store::new(file, WRITERS).unwrap(), &AtomicBool::new(false));
    let mut rng = Rng::with_seed(seed);
    let outcome = thread::scope(|scope| {
        let writers = Vec::from_iter((0..PAGES).step_by(PAGES_PER_WRITER).map(|first_page| {
            let rng = rng.fork();
            scope.spawn(move || write(store, first_page, rng, is_over))
        }));
        let is_stopped = || writers.iter().any(|it| it.is_finished());
        let cleaned = thread::scope(|scope| {
            scope.spawn(|| clean(store, move_object, rng, is_stopped)).join()
        });
        is_over.store(true, Relaxed);
        writers.into_iter().try_for_each(|it| it.join().unwrap()).and(cleaned.unwrap())
    });
    store.with_log(|log| log.check_invariants());
    outcome
}

/// Writes a few pages at random until the race `is_over`, and checks each before it is written.
fn write(
    store: &Store,
    first_page: u64,
    mut rng: Rng,
    is_over: &AtomicBool,
) -> Result<(), &'static str> {
    let (mut appender, mut bodies) = (Appender::new(Writer::Front), vec![None; PAGES_PER_WRITER]);
    let check = |place: usize, body: &Option<Vec<u8>>| {
        let mut bytes = [0; MAX_OBJECT_BYTES];
        let object = staged(store, first_page + place as u64, &mut bytes);
        let found = object.map(|it| it.open(&store.cipher, &mut bytes).unwrap());
        if found == body.as_deref() { Ok(()) } else { Err("a write was undone") }
    };
    while !is_over.load(Relaxed) {
        let place = rng.usize(..PAGES_PER_WRITER);
        check(place, &bodies[place])?;
        let page = first_page + place as u64;
        bodies[place] =
            (rng.u8(..8) > 0).then(|| rng.u64(..).to_le_bytes().repeat(rng.usize(1..=512)));
        match &bodies[place] {
            Some(body) => assert_eq!(appender.append(store, page, body, None), Ok(true)),
            None => store.discard(page..page + 1),
        }
    }
    bodies.iter().enumerate().try_for_each(|(place, body)| check(place, body))
}

/// Moves random pages, until there have been enough moves or a writer has stopped.
fn clean(
    store: &Store,
    move_object: Move,
    mut rng: Rng,
    is_stopped: impl Fn() -> bool,
) -> Result<(), &'static str> {
    let mut mover = Cleaner::new(&store.spec, 0, Duration::MAX, Instant::now()).mover;
    let (mut bytes, mut outcomes) = ([0; MAX_OBJECT_BYTES], [0; 2]);
    for _ in (0..MAX_MOVES).take_while(|_| !is_stopped()) {
        let Some(object) = staged(store, rng.u64(..PAGES), &mut bytes) else {
            thread::yield_now();
            continue;
        };
        // On a single core, a writer gets between the look-up and the move only by this.
        if rng.bool() {
            thread::yield_now();
        }
        outcomes[usize::from(move_object(&mut mover, object, &mut bytes, store))] += 1;
        if outcomes.iter().all(|&it| it >= ENOUGH_MOVES) {
            return Ok(());
        }
    }
    Err("too few moves have met a write")
}

/// Copies the object of `page` to `bytes`, if it has one.
fn staged(store: &Store, page: u64, bytes: &mut [u8]) -> Option<Object> {
    match store.with_log(|log| log.find(page, bytes)) {
        Found::Staged(object) => Some(object),
        _ => None,
    }
}
