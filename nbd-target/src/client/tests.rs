//! Tests of one connection's requests and replies, against fake queues.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use fastrand::Rng;
use rustix::io::Errno;
use swapmeet_queue::{Command, IoError, Tag};

use super::{Client, MAX_TAGS, Tags};
use crate::Terms;
use crate::fuzz::{SIZE_BYTES, requests, structured_requests};

const READ: u16 = 0;
const WRITE: u16 = 1;
const FLUSH: u16 = 3;
const TRIM: u16 = 4;
const WRITE_ZEROES: u16 = 6;
const BLOCK_STATUS: u16 = 7;
const COOKIE: &[u8] = b"a cookie";
const READABLE_BYTES: usize = SIZE_BYTES - 4096;

fn request(command: u16, offset: usize, length: usize) -> Vec<u8> {
    let (offset, length) =
        ((offset as u64).to_be_bytes(), u32::try_from(length).unwrap().to_be_bytes());
    [&b"\x25\x60\x95\x13\0\0"[..], &command.to_be_bytes(), COOKIE, &offset, &length].concat()
}

fn reply(errno: u8, data: &[u8]) -> Vec<u8> {
    [&b"\x67\x44\x66\x98\0\0\0"[..], &[errno], COOKIE, data].concat()
}

#[test]
fn requests_of_any_size_and_alignment_act_as_on_a_plain_array() {
    for seed in 0..20 {
        let mut rng = Rng::with_seed(seed);
        let (mut model, mut sent, mut expected) = (vec![0; SIZE_BYTES], Vec::new(), Vec::new());
        for _ in 0..60 {
            let unit = [1, 512, 4096][rng.usize(..3)];
            let length = (rng.usize(..=READABLE_BYTES) >> rng.u8(..16)) / unit * unit;
            let offset = (rng.usize(..=READABLE_BYTES - length) >> rng.u8(..6)) / unit * unit;
            let command = [READ, READ, WRITE, WRITE, FLUSH, TRIM, WRITE_ZEROES][rng.usize(..7)];
            let bytes = &mut model[offset..][..length];
            sent.extend(request(command, offset, length));
            if command == WRITE {
                rng.fill(bytes);
                sent.extend_from_slice(bytes);
            } else if command >= TRIM {
                bytes.fill(0);
            }
            expected.extend(reply(0, if command == READ { bytes } else { &[] }));
        }
        sent.extend(request(READ, 0, READABLE_BYTES));
        expected.extend(reply(0, &model[..READABLE_BYTES]));
        assert!(requests(&sent, 1000 << rng.u8(..12)) == expected, "seed {seed}");
    }
}

#[test]
fn a_request_that_fails_or_is_refused_does_not_disturb_the_next() {
    for (bad, errno) in [
        (request(READ, SIZE_BYTES - (1 << 20), 1 << 20), 5),
        (request(READ, SIZE_BYTES, 1), 22),
        (request(TRIM, usize::MAX, 2), 22),
        (request(WRITE_ZEROES, SIZE_BYTES, 1), 28),
        (request(99, 0, 0), 22),
        (request(BLOCK_STATUS, 0, 4096), 22),
        ([request(WRITE, SIZE_BYTES - 1, 70_000), vec![1; 70_000]].concat(), 28),
        (request(READ, 0, (32 << 20) + 1), 75),
    ] {
        let replies = requests(&[request(READ, 0, 5000), bad, request(READ, 0, 2)].concat(), 9999);
        assert!(replies == [reply(0, &[0; 5000]), reply(errno, &[]), reply(0, &[0; 2])].concat());
    }
}

/// A fake queue that fails every command with `error`.
struct Failing {
    error: IoError,
    submitted: usize,
}

impl Tags for Failing {
    fn passes_fence(&mut self, _: &Command, _: &mut bool) -> bool {
        true
    }

    fn has_free(&self) -> bool {
        true
    }

    fn submit(&mut self, _: Command, _: impl FnOnce(&mut [u8])) -> Tag {
        self.submitted += 1;
        0
    }

    fn collect(&mut self, _: Tag) -> Option<Result<&[u8], IoError>> {
        Some(Err(self.error))
    }
}

/// Sends `bytes` to a volume that fails with `error`, and checks that no reply comes before the
/// last byte is sent. Returns the replies, and how many commands were submitted.
fn exchange(bytes: &[u8], error: IoError) -> (Vec<u8>, usize) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    [&ours, &theirs].iter().for_each(|it| it.set_nonblocking(true).unwrap());
    let terms = Terms { size_bytes: 32 << 20, ..Terms::default() };
    let (mut client, mut volume) = (Client::new(ours, terms), Failing { error, submitted: 0 });
    let mut replies = Vec::new();
    for chunk in bytes.chunks(10_000) {
        assert_eq!(replies, [], "the reply came before the payload had been sent");
        theirs.write_all(chunk).unwrap();
        client.wake(true, true);
        while client.submit(&mut volume) | client.reply(&mut volume) {}
        theirs.read_to_end(&mut replies).expect_err("the connection lives");
    }
    (replies, volume.submitted)
}

#[test]
fn a_long_request_that_fails_submits_no_more_and_is_answered_after_its_payload() {
    let write = [request(WRITE, 100, 4 << 20), vec![1; 4 << 20]].concat();
    assert_eq!(exchange(&write, IoError::Lost), (reply(5, &[]), 1));
    let (replies, submitted) = exchange(&request(READ, 100, 31 << 20), IoError::Lost);
    assert!(replies == reply(5, &[]) && submitted <= MAX_TAGS, "{submitted}");
}

#[test]
fn a_request_that_is_refused_or_empty_never_reaches_the_volume() {
    for (sent, errno) in [
        ([request(WRITE, 31 << 20, 4 << 20), vec![1; 4 << 20]].concat(), 28),
        (request(READ, 32 << 20, 1), 22),
        (request(99, 0, 0), 22),
        (request(READ, 100, 0), 0),
        (request(WRITE, 100, 0), 0),
        (request(TRIM, 100, 0), 0),
    ] {
        assert_eq!(exchange(&sent, IoError::Lost), (reply(errno, &[]), 0));
    }
}

#[test]
fn an_error_keeps_its_meaning_as_far_as_the_protocol_allows() {
    for (error, errno) in [
        (IoError::OutOfRange, 22),
        (IoError::Lost, 5),
        (IoError::Corrupt, 5),
        (IoError::TimedOut, 5),
        (IoError::Abandoned, 108),
        (IoError::NoSpace, 28),
        (IoError::Origin(Errno::NOSPC), 28),
        (IoError::Origin(Errno::DQUOT), 28),
        (IoError::Origin(Errno::ROFS), 1),
        (IoError::Origin(Errno::NOMEM), 12),
        (IoError::Origin(Errno::STALE), 5),
    ] {
        assert_eq!(exchange(&request(FLUSH, 0, 0), error), (reply(errno, &[]), 1), "{error}");
    }
}

#[test]
fn a_long_read_that_fails_late_ends_the_connection_short_of_its_length() {
    let replies = requests(&[request(READ, 0, SIZE_BYTES), request(FLUSH, 0, 0)].concat(), 9999);
    assert!(replies.len() < SIZE_BYTES && replies == reply(0, &vec![0; replies.len() - 16]));
}

#[test]
fn garbage_and_oversized_writes_end_the_connection_after_the_replies_before_them() {
    for bad in [vec![0x55; 28], request(WRITE, 0, (32 << 20) + 1), request(WRITE, 0, 4096)] {
        let sent = [request(FLUSH, 0, 0), bad, request(FLUSH, 0, 0)].concat();
        assert_eq!(requests(&sent, 9999), reply(0, &[]));
    }
}

#[test]
fn garbled_requests_get_well_formed_replies_or_none() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..500 {
        let mut sent = [request(rng.u16(..7), 4000, 5000), vec![0; 5000]].concat();
        (0..rng.u8(1..4)).for_each(|_| sent[rng.usize(..28)] = rng.u8(..));
        let replies = requests(&sent, 1 << 20);
        assert!(
            replies.is_empty()
                || replies[..4] == reply(0, &[])[..4] && replies[8..16] == sent[8..16]
        );
    }
}

/// A chunk of a structured reply, whose payload is `words` and then `data`.
fn chunk(is_last: bool, kind: u16, words: &[u32], data: &[u8]) -> Vec<u8> {
    let payload = Vec::from_iter(words.iter().flat_map(|it| it.to_be_bytes()).chain(data.to_vec()));
    let length = u32::try_from(payload.len()).unwrap().to_be_bytes();
    [&b"\x66\x8e\x33\xef\0"[..], &[is_last.into()], &kind.to_be_bytes(), COOKIE, &length, &payload]
        .concat()
}

#[test]
fn structured_replies_report_holes_to_the_byte_and_errors_at_any_point() {
    let mut only_one = request(BLOCK_STATUS, 100, 1 << 20);
    only_one[5] = 1 << 3;
    let error = |errno| chunk(true, 0x8001, &[errno], &[0; 2]);
    for (sent, expected) in [
        (request(BLOCK_STATUS, 100, 70_000), chunk(true, 5, &[1, 65_436, 3, 4096, 0, 468, 3], &[])),
        (only_one, chunk(true, 5, &[1, 65_436, 3], &[])),
        (request(BLOCK_STATUS, 0, 0), error(22)),
        (request(BLOCK_STATUS, SIZE_BYTES, 1), error(22)),
        (request(READ, 100, 0), chunk(true, 0, &[], &[])),
        (request(READ, SIZE_BYTES, 1), error(22)),
        (
            request(READ, 100, 65_438),
            [chunk(false, 2, &[0, 100, 65_436], &[]), chunk(true, 1, &[0, 65_536], &[0, 7])]
                .concat(),
        ),
        (
            request(READ, SIZE_BYTES - (128 << 10), 128 << 10),
            [chunk(false, 2, &[0, 30 << 16, 1 << 16], &[]), error(5)].concat(),
        ),
    ] {
        let all = [request(WRITE, 65_537, 1), vec![7], sent.clone(), request(FLUSH, 0, 0)].concat();
        let expected = [reply(0, &[]), expected, reply(0, &[])].concat();
        assert_eq!(structured_requests(&all, 9999), expected, "{sent:?}");
    }
}
