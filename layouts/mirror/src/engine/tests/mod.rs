//! Tests that the engine keeps G1, G2 and G4 of `docs/guarantees.md` in chosen cases. `chaos.rs`
//! does so under random faults.

mod chaos;
mod world;

use swapmeet_protocol::Kind;

use self::world::{TIMEOUT, World};
use super::links::RECONNECT_GRACE;
use swapmeet_queue::IoError;
use swapmeet_volume::SlabMap;

use super::*;
use crate::map::CopySet;

const DONE: Option<Result<(), IoError>> = Some(Ok(()));
const WAITING: Option<Result<(), IoError>> = None;
const OUT_OF_MEMORY: Fault = Fault::Local(5);

/// A swap volume with one queue and two copies on two donors. Pages 0 to 7 hold version 1.
fn mirror() -> World {
    let mut world = World::new(1, 2, 2);
    assert_eq!(world.run(MirrorOp::Write, 0..8, 1), DONE);
    world
}

#[test]
fn unwritten_and_zeroed_pages_read_as_zeros_without_a_donor() {
    let mut world = mirror();
    assert_eq!(world.run(MirrorOp::Zero, 2..4, 0), DONE);
    assert_eq!(world.read(1..9), [1, 0, 0, 1, 1, 1, 1, 0]);
    assert_eq!(world.map.slab(0).written_pages(), 6);
    (0..2).for_each(|donor| world.break_link(0, donor, Fault::Silent));
    assert_eq!(world.run(MirrorOp::Zero, 0..4096, 0), DONE);
    assert_eq!(world.read(0..8), [0; 8]);
}

#[test]
fn a_request_across_slabs_reaches_the_donors_of_each() {
    let mut world = World::new(1, 3, 2);
    assert_eq!(world.run(MirrorOp::Write, 511..513, 1), DONE);
    assert_eq!([0, 1, 2].map(|donor| world.held(donor, 511)), [Some(1), Some(1), Some(0)]);
    assert_eq!([0, 1, 2].map(|donor| world.held(donor, 512)), [Some(0), Some(1), Some(1)]);
    assert_eq!(world.read(510..514), [0, 1, 1, 0]);
}

#[test]
fn a_request_out_of_range_fails() {
    let mut world = mirror();
    for (op, pages) in
        [(MirrorOp::Read, 4095..4097), (MirrorOp::Zero, 0..u64::MAX), (MirrorOp::Write, 0..9)]
    {
        assert_eq!(world.run(op, pages, 1), Some(Err(IoError::OutOfRange)));
    }
}

#[test]
fn a_write_is_acknowledged_only_when_every_current_copy_holds_it() {
    let mut world = mirror();
    world.submit(0, 0, MirrorOp::Write, 0..1, 2);
    world.deliver(0);
    world.advance(0);
    assert_eq!(world.queues[0].results[0], WAITING);
    assert_eq!(world.deliver_all(), DONE);
}

#[test]
fn a_copy_goes_stale_only_by_missing_a_write_that_another_holds() {
    let mut world = mirror();
    world.break_link(0, 0, Fault::Silent);
    assert_eq!(world.read(0..1), [1]);
    world.submit(0, 0, MirrorOp::Write, 0..1, 2);
    assert_eq!(world.current(0), [0, 1]);
    assert_eq!(world.deliver_all(), DONE);
    assert_eq!((world.current(0), world.current(512)), (vec![1], vec![1, 0]));

    world.connect(0, 0);
    world.break_link(0, 1, Fault::Silent);
    assert_eq!(world.run(MirrorOp::Read, 0..1, 0), WAITING);
}

#[test]
fn two_queues_cannot_drop_each_others_copy() {
    let mut world = World::new(2, 2, 2);
    for queue in 0..2 {
        world.break_link(queue, queue, Fault::Silent);
        world.submit(queue, 0, MirrorOp::Write, queue as u64..queue as u64 + 1, 1);
    }
    assert_eq!((world.deliver_all(), world.queues[1].results[0]), (DONE, WAITING));
    world.connect(1, 1);
    world.deliver_all();
    assert_eq!((world.read(0..2), world.current(0)), (vec![1, 1], vec![1]));
}

#[test]
fn after_a_cut_of_every_link_a_write_waits_for_all_of_them() {
    let mut world = mirror();
    (0..2).for_each(|donor| world.break_link(0, donor, Fault::Silent));
    assert_eq!(world.run(MirrorOp::Write, 0..1, 2), WAITING);
    world.wait(100 * RECONNECT_GRACE);
    world.connect(0, 0);
    assert_eq!(world.deliver_all(), WAITING);
    world.connect(0, 1);
    assert_eq!((world.deliver_all(), world.current(0)), (DONE, vec![0, 1]));
}

#[test]
fn a_local_fault_is_waited_out_but_not_for_ever() {
    let mut world = mirror();
    world.break_link(0, 0, OUT_OF_MEMORY);
    assert_eq!(world.run(MirrorOp::Write, 0..1, 2), WAITING);
    world.wait(RECONNECT_GRACE);
    assert_eq!((world.deliver_all(), world.current(0)), (DONE, vec![1]));
    assert_eq!(world.run(MirrorOp::Write, 512..513, 2), DONE, "it delays only once");
}

#[test]
fn a_local_fault_in_the_first_write_is_waited_out_too() {
    let mut world = World::new(1, 2, 2);
    world.wait(RECONNECT_GRACE);
    world.submit(0, 0, MirrorOp::Write, 0..1, 1);
    world.break_link(0, 0, OUT_OF_MEMORY);
    assert_eq!(world.deliver_all(), WAITING);
}

#[test]
fn a_read_that_has_its_page_does_not_wait_to_correct_a_bad_copy() {
    let mut world = World::new(1, 3, 3);
    world.run(MirrorOp::Write, 0..1, 1);
    world.corrupt(0, 0);
    world.submit(0, 0, MirrorOp::Read, 0..1, 0);
    while world.in_flight[0].donor == 0 {
        world.deliver(0);
        world.advance(0);
    }
    world.deliver(0);
    world.break_link(0, 0, Fault::Silent);
    world.map.lose_donor(DonorIndex(1));
    assert_eq!((world.deliver_all(), world.versions(0, 0, 0..1)), (DONE, vec![1]));
}

#[test]
fn a_link_that_never_works_holds_up_no_write() {
    let mut world = mirror();
    world.break_link(0, 0, OUT_OF_MEMORY);
    world.connect(0, 0);
    world.submit(0, 0, MirrorOp::Write, 0..1, 2);
    world.break_link(0, 0, OUT_OF_MEMORY);
    assert_eq!(world.deliver_all(), DONE);
}

#[test]
fn bad_pages_are_bypassed_and_corrected_whichever_copies_they_are_in() {
    let mut world = World::new(1, 3, 3);
    world.run(MirrorOp::Write, 0..4, 1);
    for (donor, page) in [(0, 1), (0, 2), (1, 2), (2, 1)] {
        world.corrupt(donor, page);
    }
    assert_eq!(world.read(0..4), [1; 4]);
    assert_eq!([world.held(0, 1), world.held(0, 2), world.held(1, 2)], [Some(1); 3]);
    assert_eq!(world.map.checksum_errors(), 3);
}

#[test]
fn a_bad_copy_is_corrected_although_reads_have_moved_on_to_another_donor() {
    let mut world = mirror();
    world.corrupt(0, 3);
    world.submit(0, 0, MirrorOp::Read, 0..8, 0);
    (1..4).for_each(|tag| world.submit(0, tag, MirrorOp::Read, 4..8, 0));
    assert_eq!(Vec::from_iter(world.in_flight.iter().map(|it| it.donor)), [0, 0, 0, 1]);
    assert_eq!((world.deliver_all(), world.versions(0, 0, 0..8)), (DONE, vec![1; 8]));
    assert_eq!((world.held(0, 3), world.map.checksum_errors()), (Some(1), 1));
}

#[test]
fn a_bad_copy_is_corrected_and_counted_once_although_a_donor_is_late_meanwhile() {
    for (copies, prompt_transfers) in [(2, 1), (3, 2)] {
        let mut world = World::new(1, copies.into(), copies);
        world.run(MirrorOp::Write, 0..1, 1);
        world.corrupt(0, 0);
        world.submit(0, 0, MirrorOp::Read, 0..1, 0);
        for _ in 0..prompt_transfers {
            world.deliver(0);
            world.advance(0);
        }
        world.wait(Duration::from_millis(25));
        world.advance(0);
        assert_eq!((world.deliver_all(), world.versions(0, 0, 0..1)), (DONE, vec![1]));
        assert_eq!((world.held(0, 0), world.map.checksum_errors()), (Some(1), 1));
    }
}

#[test]
fn a_page_fails_only_when_no_copy_of_it_can_be_right() {
    let mut world = mirror();
    (0..2).for_each(|donor| world.corrupt(donor, 3));
    world.break_link(0, 1, Fault::Silent);
    assert_eq!(world.run(MirrorOp::Read, 0..8, 0), WAITING);
    world.connect(0, 1);
    assert_eq!(world.deliver_all(), Some(Err(IoError::Corrupt)));
    assert_eq!(world.run(MirrorOp::Write, 3..4, 2), DONE);
    assert_eq!(world.read(2..5), [1, 2, 1]);
}

#[test]
fn a_write_in_flight_is_not_taken_for_corruption() {
    let mut world = mirror();
    world.submit(0, 1, MirrorOp::Write, 0..1, 2);
    world.deliver(0);
    world.submit(0, 0, MirrorOp::Read, 0..1, 0);
    world.deliver(1);
    world.advance(0);
    assert_eq!(world.queues[0].results[0], WAITING);
    assert_eq!((world.deliver_all(), world.versions(0, 0, 0..1)), (DONE, vec![2]));
    assert_eq!(world.map.checksum_errors(), 0);
}

#[test]
fn patches_of_one_page_from_two_queues_both_last() {
    let mut world = World::new(2, 2, 2);
    world.run(MirrorOp::Write, 0..1, 1);
    world.corrupt(0, 0);
    let mut expected = world.donors[1][..4096].to_vec();
    for (queue, start, end) in [(0, 10, 522), (1, 4000, 4096)] {
        world.queues[queue].buffers.get_mut(0).fill(0xab);
        expected[start.into()..end.into()].fill(0xab);
        world.submit(queue, 0, MirrorOp::Patch { start, end }, 0..1, 0);
    }
    world.deliver_all();
    assert_eq!((world.deliver_all(), world.queues[1].results[0]), (DONE, DONE));
    assert!(world.donors.iter().all(|donor| donor[..4096] == expected));
    assert!(world.map.checksums.verify(0, &mut expected));
}

#[test]
fn a_page_whose_write_was_cut_short_takes_one_copys_bytes_for_good() {
    let mut world = mirror();
    world.map.checksums.set_write_intent(2..3, true);
    world.corrupt(0, 2);
    let torn = world.donors[0][2 * 4096..][..4096].to_vec();
    for _ in 0..2 {
        assert_eq!(world.run(MirrorOp::Read, 2..3, 0), DONE);
        assert_eq!(world.queues[0].buffers.get_mut(0)[..4096], torn);
        world.break_link(0, 0, Fault::Silent);
    }
    assert_eq!(world.map.checksum_errors(), 0);
}

#[test]
fn zeroing_that_was_cut_short_does_not_bring_out_the_damage_in_an_unwritten_page() {
    let mut world = World::of(Kind::Named, 1, 1, 1);
    world.corrupt(0, 0);
    world.submit(0, 0, MirrorOp::Zero, 0..1, 0);
    world.break_link(0, 0, Fault::Silent);
    world.wait(TIMEOUT);
    assert_eq!(world.deliver_all(), Some(Err(IoError::TimedOut)));
    world.connect(0, 0);
    assert_eq!(world.read(0..1), [0]);
}

#[test]
fn a_long_request_that_makes_progress_does_not_time_out() {
    let mut world = World::of(Kind::Named, 1, 1, 1);
    world.run(MirrorOp::Write, 0..8, 1);
    world.submit(0, 1, MirrorOp::Write, 8..9, 1);
    world.submit(0, 0, MirrorOp::Zero, 0..16, 0);
    world.wait(TIMEOUT);
    world.deliver(1);
    assert_eq!(world.deliver_all(), DONE);
}

#[test]
fn reads_keep_to_the_donor_of_the_last_one() {
    let mut world = World::new(1, 2, 2);
    world.run(MirrorOp::Write, 511..513, 1);
    world.submit(0, 0, MirrorOp::Read, 511..512, 0);
    world.submit(0, 1, MirrorOp::Read, 512..513, 0);
    assert_eq!(Vec::from_iter(world.in_flight.iter().map(|it| it.donor)), [0, 0]);
}

#[test]
fn a_write_that_timed_out_cannot_overtake_a_later_one() {
    let mut world = World::new(2, 1, 1);
    world.submit(1, 0, MirrorOp::Write, 0..1, 1);
    world.break_link(1, 0, Fault::Silent);
    world.wait(TIMEOUT);
    world.advance(1);
    assert_eq!(world.queues[1].results[0], Some(Err(IoError::TimedOut)));
    assert_eq!(world.run(MirrorOp::Write, 0..1, 2), WAITING);
    world.land(0, 4096);
    world.connect(1, 0);
    assert_eq!((world.deliver_all(), world.read(0..1)), (DONE, vec![2]));
}

#[test]
fn a_page_is_not_resynced_from_a_copy_that_a_timed_out_write_may_yet_change() {
    let mut world = World::new(2, 1, 1);
    world.run(MirrorOp::Write, 0..1, 1);
    world.submit(1, 0, MirrorOp::Write, 0..1, 2);
    world.break_link(1, 0, Fault::Silent);
    world.wait(TIMEOUT);
    world.advance(1);
    assert_eq!(world.run(MirrorOp::Read, 0..1, 0), WAITING);
    world.land(0, 4096);
    world.connect(1, 0);
    assert_eq!((world.deliver_all(), world.read(0..1)), (DONE, vec![2]));
}

#[test]
fn a_scrub_corrects_the_copy_that_reads_never_use() {
    let mut world = mirror();
    world.corrupt(1, 5);
    assert_eq!((world.read(0..8), world.held(1, 5)), (vec![1; 8], None));
    assert_eq!(world.run(MirrorOp::Scrub { copy: CopySet::only(1) }, 0..8, 0), DONE);
    assert_eq!(world.held(1, 5), Some(1));
}

#[test]
fn a_queue_catches_up_only_when_its_earlier_transfers_have_ended() {
    let mut world = mirror();
    world.submit(0, 0, MirrorOp::Read, 0..1, 0);
    world.map.next_epoch();
    world.submit(0, 1, MirrorOp::Read, 1..2, 0);
    assert!(!world.map.has_caught_up_with(world.map.epoch()));
    world.deliver(0);
    world.advance(0);
    assert!(world.map.has_caught_up_with(world.map.epoch()));
}

#[test]
fn waiting_ends_in_an_error_when_the_loss_is_certain_or_the_user_says_so() {
    let mut world = mirror();
    (0..2).for_each(|donor| world.break_link(0, donor, Fault::HungUp));
    world.map.lose_donor(DonorIndex(0));
    assert_eq!(world.run(MirrorOp::Read, 0..1, 0), WAITING);
    world.map.lose_donor(DonorIndex(1));
    assert_eq!(world.deliver_all(), Some(Err(IoError::Lost)));
    assert_eq!(world.run(MirrorOp::Write, 0..1, 2), Some(Err(IoError::Lost)));

    let mut world = mirror();
    (0..2).for_each(|donor| world.break_link(0, donor, Fault::Silent));
    assert_eq!(world.run(MirrorOp::Write, 0..1, 2), WAITING);
    world.map.flags.abandon();
    assert_eq!(world.deliver_all(), Some(Err(IoError::Abandoned)));
}

/// Starts a read of `pages` on `tag`, lets its donor be late, and returns that donor.
fn read_from_a_late_donor(world: &mut World, tag: Tag, pages: std::ops::Range<u64>) -> usize {
    world.submit(0, tag, MirrorOp::Read, pages, 0);
    let late = world.in_flight[0].donor;
    world.wait(Duration::from_millis(25));
    world.advance(0);
    late
}

#[test]
fn a_read_leaves_a_late_donor_whose_answer_then_disturbs_nothing() {
    let mut world = mirror();
    let late = read_from_a_late_donor(&mut world, 0, 0..2);
    assert_eq!(Vec::from_iter(world.in_flight.iter().map(|it| it.donor)), [late, 1 - late]);
    world.deliver(1);
    world.advance(0);
    assert_eq!((world.queues[0].results[0], world.versions(0, 0, 0..2)), (DONE, vec![1, 1]));

    // The same tag writes, and the abandoned READ lands before the write's bytes are sent.
    world.submit(0, 0, MirrorOp::Write, 4..6, 2);
    world.deliver(0);
    world.deliver(world.in_flight.iter().position(|it| it.donor != late).unwrap());
    world.advance(0);
    assert_eq!(world.queues[0].results[0], WAITING, "the READ's end passed for the write's");
    assert_eq!(world.deliver_all(), DONE);
    assert_eq!([0, 1].map(|donor| world.held(donor, 4)), [Some(2); 2]);
    assert_eq!(world.current(0), [0, 1]);
}

#[test]
fn a_read_stays_with_a_late_donor_that_has_the_only_current_copy() {
    let mut world = mirror();
    world.break_link(0, 0, Fault::Silent);
    assert_eq!(world.run(MirrorOp::Write, 0..1, 2), DONE);
    world.connect(0, 0);
    assert_eq!((read_from_a_late_donor(&mut world, 0, 0..1), world.in_flight.len()), (1, 1));
    assert_eq!((world.deliver_all(), world.versions(0, 0, 0..1)), (DONE, vec![2]));
}

#[test]
fn no_slab_is_freed_under_an_abandoned_read() {
    let mut world = mirror();
    read_from_a_late_donor(&mut world, 0, 0..1);
    world.deliver(1);
    world.advance(0);
    let epoch = world.map.next_epoch();
    world.advance(0);
    assert!(!world.map.has_caught_up_with(epoch));
    world.deliver_all();
    assert!(world.map.has_caught_up_with(epoch));
}

#[test]
fn reads_keep_to_one_donor_until_it_has_a_batch() {
    let mut world = mirror();
    (0..4).for_each(|tag| world.submit(0, tag, MirrorOp::Read, 0..8, 0));
    assert_eq!(Vec::from_iter(world.in_flight.iter().map(|it| it.donor)), [0, 0, 1, 1]);
}

#[test]
fn reads_do_not_keep_to_a_slow_donor_that_a_burst_has_reached() {
    let mut world = mirror();
    (0..3).for_each(|tag| world.submit(0, tag, MirrorOp::Read, 0..8, 0));
    (0..2).for_each(|_| world.deliver(0));
    world.advance(0);
    assert_eq!(Vec::from_iter(world.in_flight.iter().map(|it| it.donor)), [1]);
    world.wait(Duration::from_millis(15));
    world.deliver_all();
    world.submit(0, 0, MirrorOp::Read, 0..1, 0);
    assert_eq!(world.in_flight[0].donor, 0);
}
