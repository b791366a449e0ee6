//! Every message keeps the encoding that its version gave it, and no input makes a decoder panic.

use std::fmt::Debug;

use serde::de::DeserializeOwned;

use super::*;
use crate::limits::{MAX_GROUP_SLABS, MAX_GROUPS, MAX_MESSAGE_BYTES};
use crate::{Account, Fingerprint, Greeting, GroupShape, Layout, SlabCopy};

/// One line of hexadecimal for each of `requests`, and then for each of `replies`.
const VERSION_1: &str = include_str!("version-1.hex");

/// One line of hexadecimal for each of `version_2_requests`, and then of `version_2_replies`.
const VERSION_2: &str = include_str!("version-2.hex");

/// One line of hexadecimal for each of `version_3_requests`, and then of `version_3_replies`.
const VERSION_3: &str = include_str!("version-3.hex");

/// One line of hexadecimal for a `WriterVersion` request, its reply, and a tender's record.
const VERSION_4: &str = include_str!("version-4.hex");

/// One line of hexadecimal for each of `version_5_requests`, and then of `version_5_replies`.
const VERSION_5: &str = include_str!("version-5.hex");

const VOLUME: VolumeId = VolumeId([1; 16]);
const SEQUENCE: Serial = Serial { claim: 3, step: 5 };
const GENERATION: Serial = Serial { claim: 3, step: 4 };
const REMOTE_ADDR: RemoteAddr = RemoteAddr { address: 1 << 40, key: 77 };

fn identity() -> Identity {
    let (name, zone) = (Name::lossy("node1"), Name::lossy("rack2"));
    let address = "[2001:db8::1]:7464".parse().unwrap();
    Identity { name, zone, address, incarnation: Incarnation([2; 16]) }
}

fn host() -> Host {
    Host { name: Name::lossy("node7"), machine_id: [4; 16], boot_id: [5; 16] }
}

fn members() -> Vec<Member> {
    vec![Member { identity: identity(), epoch: 3, is_up: true }]
}

fn record(kind: Kind, host: Option<Host>) -> Record {
    Record {
        volume: VOLUME,
        name: Name::lossy("db"),
        kind,
        size_bytes: 16 << 20,
        base_bytes: 8 << 20,
        vacant: vec![0],
        layout: Layout::Mirrored { slab_bytes: 16 << 20, copies: 1 },
        lease: Some(Duration::from_secs(3600)),
        sequence: SEQUENCE,
        generation: GENERATION,
        host,
        zone: Name::lossy("rack1"),
        acting_set: vec![0],
        donors: vec![identity()],
        slabs: vec![vec![SlabCopy { donor: 0, region: REMOTE_ADDR, is_current: true }]],
    }
}

fn donor() -> DonorInfo {
    let (ask, price, age) = (Price::new(0.25), Price::new(3.0), Duration::from_secs(2));
    DonorInfo {
        identity: identity(),
        duty: Duty::Stopping,
        lend_bytes: 9,
        held_bytes: 8,
        free_bytes: 1,
        excess_bytes: 2,
        wish_bytes: 3,
        ask,
        price,
        adverts: vec![Advert { donor: identity(), ask, price, free_bytes: 4, age }],
        forgotten: vec![Incarnation([7; 16])],
    }
}

fn requests() -> Vec<Request> {
    let (volume, slab) = (VOLUME, 300);
    vec![
        Request::Describe,
        Request::Meet(members()),
        Request::List,
        Request::Fetch(volume),
        Request::Reserve(Name::lossy("db")),
        Request::Open(volume),
        Request::Grant { volume, slab, bytes: 2 << 20, sequence: SEQUENCE, bid: Price::FIRM },
        Request::Store(record(Kind::Swap, Some(host()))),
        Request::Commit(volume),
        Request::Lock(volume),
        Request::Connect { volume, generation: GENERATION, queue: 2 },
        Request::SaveChecksums { volume, generation: GENERATION, slab, table: vec![9; 3] },
        Request::LoadChecksums { volume, slab },
        Request::Release(volume),
        Request::Enlist(record(Kind::Named, None)),
        Request::Renew {
            volume,
            generation: GENERATION,
            demand: Some(Demand { bid: Price::new(2.0), bytes: 9 }),
        },
        Request::Reclaim(volume),
        Request::Lend(1 << 30),
        Request::Drain,
        Request::Forget(Incarnation([2; 16])),
        Request::Fence { volume, claim: 4, host: host().name },
        Request::Delete(volume),
        Request::Deleted(vec![volume]),
        Request::Trade {
            cache: record(Kind::Cache, None),
            kept: vec![slab],
            reserves: vec![Price::LEAST],
        },
    ]
}

fn replies() -> Vec<Reply> {
    let peer_text = || PeerText("why".to_owned());
    let ticket = |rdma| Reply::Ticket(Ticket { token: Token([6; 16]), rdma, has_tcp: true });
    let name = Name::lossy("db");
    let mut replies = vec![
        Reply::Done,
        Reply::Donor(donor()),
        Reply::Members(members()),
        Reply::Volumes(vec![Listing {
            volume: VOLUME,
            name,
            kind: Kind::Named,
            sequence: SEQUENCE,
            host: Some(host()),
        }]),
        Reply::Record(record(Kind::Named, None)),
        Reply::Granted(REMOTE_ADDR),
        ticket(Ok(RdmaPort { port: 40_000, read_depth: 16, scratch: REMOTE_ADDR })),
        ticket(Err(peer_text())),
        Reply::Checksums(vec![9; 3]),
        Reply::VolumeState(VolumeState {
            record: record(Kind::Named, None),
            claim: 4,
            silence: Duration::from_secs(6),
            is_connected: true,
        }),
        Reply::Deleted(vec![VOLUME]),
        Reply::Traded { donor: donor(), lost: vec![300] },
    ];
    let refusals = [
        Refusal::NoSuchVolume,
        Refusal::Full { free_bytes: 4096 },
        Refusal::Stopping,
        Refusal::Invalid,
        Refusal::Busy,
        Refusal::NameTaken,
        Refusal::Outdated,
        Refusal::Failed(peer_text()),
        Refusal::TakenOver(host().name),
        Refusal::Deleted,
        Refusal::Outbid(Price::new(0.5)),
    ];
    replies.extend(refusals.map(Reply::Refused));
    replies
}

fn encode(messages: &[impl Serialize]) -> Vec<Vec<u8>> {
    messages.iter().map(|message| postcard::to_stdvec(message).unwrap()).collect()
}

fn extended_record() -> Record {
    let layout = Layout::Extended { slab_bytes: 2 << 20, copies: 1, data: vec![9; 3] };
    Record { layout, vacant: Record::vacant_list([], true), ..record(Kind::Named, None) }
}

fn version_2_requests() -> Vec<Request> {
    vec![Request::Inspect, Request::Store(extended_record()), Request::Enlist(extended_record())]
}

fn version_2_replies() -> Vec<Reply> {
    let silence = Duration::from_secs(6);
    let inspection = Inspection { volume: VOLUME, sequence: SEQUENCE, silence, is_connected: true };
    vec![Reply::Inspections(vec![inspection]), Reply::Record(extended_record())]
}

/// A packed volume with one whole group of this shape, and then a vacant entry.
pub(crate) fn packed_record(kind: Kind, data: u8, parity: u8) -> Record {
    let members = 0..data + parity;
    let donor = |number| Identity { incarnation: Incarnation([number; 16]), ..identity() };
    let member =
        |donor: u8| SlabCopy { donor: donor.into(), region: REMOTE_ADDR, is_current: true };
    let groups = vec![GroupShape { data, parity, slab_bytes: 2 << 20 }, GroupShape::default()];
    Record {
        layout: Layout::Packed { copies: parity + 1, groups },
        donors: members.clone().map(donor).collect(),
        slabs: vec![members.map(member).collect(), Vec::new()],
        vacant: vec![1],
        ..record(kind, Some(host()))
    }
}

fn version_3_requests() -> Vec<Request> {
    vec![
        Request::Store(packed_record(Kind::Swap, 2, 1)),
        Request::Enlist(record(Kind::Scratch, None)),
    ]
}

fn version_3_replies() -> Vec<Reply> {
    let record = packed_record(Kind::Scratch, 2, 1);
    let Record { volume, name, kind, sequence, host, .. } = record.clone();
    vec![
        Reply::Volumes(vec![Listing { volume, name, kind, sequence, host }]),
        Reply::Record(record),
    ]
}

fn version_4_replies() -> Vec<Reply> {
    let tended = record(Kind::Named, Some(host().as_tender()));
    vec![Reply::WriterVersion(Version(4)), Reply::Record(tended)]
}

fn usage() -> Usage {
    Usage { owner: host().name, stored_bytes: Some(1 << 20) }
}

fn version_5_requests() -> Vec<Request> {
    vec![
        Request::Report { volume: VOLUME, generation: GENERATION, usage: usage() },
        Request::Accounts,
    ]
}

fn version_5_replies() -> Vec<Reply> {
    let (host, release, key) = (host().name, Name::lossy("0.2.0"), Fingerprint([8; 4]));
    let connections = vec![(host.clone(), key)];
    let writer = Some(Greeting { host, release, keys: vec![key], per_host_bytes: Some(9) });
    let account = Account {
        volume: VOLUME,
        held_bytes: 2 << 20,
        is_revocable: false,
        usage: usage(),
        writer,
    };
    vec![Reply::Accounts(Accounts {
        volumes: vec![account],
        connections,
        is_key_file_broken: true,
    })]
}

#[test]
fn any_two_claims_of_a_detached_volume_meet_and_no_promised_loss_prevents_one() {
    for (copies, donors) in (1..=4).flat_map(|it| (u16::from(it)..12).map(move |n| (it, n))) {
        let layout = Layout::Mirrored { slab_bytes: 2 << 20, copies };
        let record =
            Record { layout, acting_set: (0..donors).collect(), ..record(Kind::Named, None) };
        let (away, donors) = (record.dispensable_donors(), usize::from(donors));
        let losses = usize::from(copies) - 1;
        assert!(2 * away < donors && donors - losses > away);
        assert_eq!(away == losses, donors >= record.wanted_acting_donors());
    }
}

#[test]
fn every_message_stays_as_its_version_made_it() {
    for (version, requests, replies, fixture) in [
        (1, requests(), replies(), VERSION_1),
        (2, version_2_requests(), version_2_replies(), VERSION_2),
        (3, version_3_requests(), version_3_replies(), VERSION_3),
        (4, vec![Request::WriterVersion(VOLUME)], version_4_replies(), VERSION_4),
        (5, version_5_requests(), version_5_replies(), VERSION_5),
    ] {
        let encoded = [encode(&requests), encode(&replies)].concat();
        let text: String = encoded.iter().map(|bytes| hex::encode(bytes) + "\n").collect();

        assert!(text == fixture, "the messages of version {version} are now:\n{text}");
        assert!(requests.iter().all(|request| request.version() == Version(version)));
        assert!(replies.iter().all(|reply| reply.clone().for_version(Version(version)) == *reply));
    }
}

#[test]
fn an_older_peer_is_told_that_scratch_is_mirrored_swap() {
    let mirrored = record(Kind::Scratch, None);
    let state = |record| {
        Reply::VolumeState(VolumeState {
            record,
            claim: 4,
            silence: Duration::ZERO,
            is_connected: true,
        })
    };
    for version in [Version::FIRST, Version(2)] {
        assert_eq!(state(mirrored.clone()).for_version(version), state(record(Kind::Swap, None)));
        for reply in version_3_replies() {
            match reply.for_version(version) {
                Reply::Volumes(listings) => assert_eq!(listings[0].kind, Kind::Swap),
                Reply::Record(it) => {
                    assert_eq!((it.kind, it.version()), (Kind::Swap, Version::FIRST))
                }
                other => panic!("{other:?}"),
            }
        }
    }
}

#[test]
fn a_garbled_message_is_refused_or_is_another_message() {
    garble(
        &[requests(), version_2_requests(), version_3_requests(), version_5_requests()].concat(),
    );
    garble(&[replies(), version_2_replies(), version_3_replies(), version_5_replies()].concat());
}

fn garble<T: Serialize + DeserializeOwned + PartialEq + Debug>(messages: &[T]) {
    let mut rng = fastrand::Rng::with_seed(1);
    for (message, encoded) in messages.iter().zip(encode(messages)) {
        assert_eq!(postcard::from_bytes::<T>(&encoded).as_ref(), Ok(message));
        for _ in 0..500 {
            assert!(postcard::from_bytes::<T>(&encoded[..rng.usize(..encoded.len())]).is_err());
            let mut bytes = encoded.clone();
            (0..rng.u8(1..4)).for_each(|_| bytes[rng.usize(..encoded.len())] = rng.u8(..));
            if let Ok(other) = postcard::from_bytes::<T>(&bytes) {
                assert_eq!(postcard::from_bytes(&encode(&[&other])[0]), Ok(other));
            }
        }
    }
}

#[test]
fn a_record_that_names_a_donor_twice_or_an_unlisted_one_is_invalid() {
    let valid = record(Kind::Named, None);
    let copy = valid.slabs[0][0];
    assert!(valid.is_valid());
    for slab in [vec![copy; 2], vec![SlabCopy { donor: 1, ..copy }]] {
        assert!(!Record { slabs: vec![slab], ..valid.clone() }.is_valid());
    }
    assert!(!Record { acting_set: vec![1], ..valid }.is_valid());
}

#[test]
fn a_packed_record_needs_one_possible_shape_for_each_group() {
    let widest = packed_record(Kind::Swap, 8, 3);
    let with = |copies, groups: &[GroupShape]| Record {
        layout: Layout::Packed { copies, groups: groups.to_vec() },
        ..widest.clone()
    };
    let (shape, vacant) =
        (GroupShape { data: 8, parity: 3, slab_bytes: 2 << 20 }, GroupShape::default());
    assert!(with(4, &[shape, vacant]).is_valid());
    assert!(Record { slabs: Vec::new(), vacant: Vec::new(), ..with(4, &[]) }.is_valid());
    for impossible in [
        vacant,
        GroupShape { data: 0, ..shape },
        GroupShape { data: 9, ..shape },
        GroupShape { parity: 4, ..shape },
        GroupShape { slab_bytes: 0, ..shape },
        GroupShape { slab_bytes: 4097, ..shape },
        GroupShape { slab_bytes: 2 << 30, ..shape },
    ] {
        assert!(!with(4, &[impossible, vacant]).is_valid(), "{impossible:?}");
    }
    for invalid in [
        with(4, &[shape]),
        with(0, &[shape, vacant]),
        with(5, &[shape, vacant]),
        Record { layout: widest.layout.clone(), ..packed_record(Kind::Swap, 9, 3) },
        Record { layout: Layout::Mirrored { slab_bytes: 2 << 20, copies: 4 }, ..widest.clone() },
    ] {
        assert!(!invalid.is_valid(), "{invalid:?}");
    }
}

#[test]
fn the_largest_valid_packed_record_fits_in_a_message() {
    let mut members = packed_record(Kind::Swap, 8, 3).slabs.remove(0);
    assert_eq!(members.len(), MAX_GROUP_SLABS);
    members.iter_mut().for_each(|it| it.region = RemoteAddr { address: u64::MAX, key: u32::MAX });
    let shape = GroupShape { data: 8, parity: 3, slab_bytes: 1 << 30 };
    let of = |groups| Record {
        layout: Layout::Packed { copies: 4, groups: vec![shape; groups] },
        slabs: vec![members.clone(); groups],
        ..packed_record(Kind::Swap, 8, 3)
    };
    assert!(of(MAX_GROUPS).is_valid() && !of(MAX_GROUPS + 1).is_valid());
    assert!(encode(&[Request::Store(of(MAX_GROUPS))])[0].len() < MAX_MESSAGE_BYTES / 2);
}
