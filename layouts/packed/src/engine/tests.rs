//! Tests how the engine shares its tags. The simulator tests the rest of it.

use swapmeet_volume::StateFile;

use super::*;
use crate::codec::Codec;
use crate::log::Supply;
use crate::state::State;

#[test]
fn writes_that_wait_for_doubtful_room_leave_tags_for_reads() {
    // The volume has no groups and no `--size`, so no write has room.
    let (spec, now) = (PackedSpec::miniature(0, 64, 2, Codec::None), Instant::now());
    let file = StateFile::create_with_words(None, State::word_count(&spec, 1), 2).unwrap();
    State::create(&file, spec, 1, [1; 32]);
    let store = Arc::new(Store::new(file, 1).unwrap());
    let mut engine = PackedEngine::new(store.clone(), 0, BUFFER_BYTES, None, now).unwrap();
    let mut buffers = Buffers::new(DEPTH, BUFFER_BYTES).unwrap();
    for tag in 0..DEPTH {
        buffers.get_mut(tag)[0] = 1;
        engine.submit(tag, Command { op: Op::Write, pages: tag.into()..u64::from(tag) + 1 });
    }
    let mut refusals_with = |supply| {
        store.with_log(|log| log.supply = supply);
        let mut refusals = 0;
        engine.turn(now, &mut buffers, &mut |action| {
            assert!(matches!(action, Action::Finish(_, Err(IoError::NoSpace))));
            refusals += 1;
        });
        refusals
    };
    let supplies = [Supply::Open, Supply::Doubtful, Supply::Doubtful, Supply::Full];
    assert_eq!(supplies.map(&mut refusals_with), [0, 4, 0, 28]);
}
