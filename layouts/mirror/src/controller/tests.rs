//! Tests the state file that a controller leaves for the next worker. The controller's decisions
//! are tested by the simulator.

use std::sync::atomic::Ordering::SeqCst;
use std::{fs, iter};

use swapmeet_protocol::limits::MAX_NAME_CHARS;
use swapmeet_protocol::{Host, Identity, Kind, Name, RemoteAddr, Serial, SlabCopy, VolumeId};
use swapmeet_volume::{Geometry, RestartState, StateFile};

use super::*;
use crate::layout::record_layout;

/// The words of `sample`'s file that are not zero, each as its number and its value.
const VERSION_1: &str = include_str!("state-version-1.txt");
const FILE_BYTES: u64 = 18_952;

fn sample(path: &std::path::Path, name: &str, donors: usize) -> (MirrorController, Record) {
    let (name, geometry) = (Name::lossy(name), Geometry::new(16 << 20, None, 1).unwrap());
    let address = "[2001:db8:1:2:3:4:5:6]:65535".parse().unwrap();
    let donor = Identity {
        name: name.clone(),
        zone: name.clone(),
        address,
        incarnation: Incarnation([2; 16]),
    };
    let host = Host { name: name.clone(), machine_id: [4; 16], boot_id: [5; 16] };
    let copy = |key| {
        vec![SlabCopy { donor: 1, region: RemoteAddr { address: 4096, key }, is_current: true }]
    };
    let record = Record {
        volume: VolumeId([1; 16]),
        name: name.clone(),
        kind: Kind::Named,
        size_bytes: geometry.bytes(),
        base_bytes: geometry.bytes(),
        vacant: Vec::new(),
        layout: record_layout(geometry),
        lease: Some(Duration::MAX),
        sequence: Serial { claim: 3, step: 5 },
        generation: Serial { claim: 3, step: 1 },
        host: Some(host),
        zone: name.clone(),
        acting_set: vec![1],
        donors: iter::repeat_n(donor, donors).collect(),
        slabs: (0..8).map(copy).collect(),
    };
    let map = Arc::new(Map::new(
        StateFile::create(Some(path), geometry, donors).unwrap(),
        Kind::Named,
        3,
    ));
    map.checksums.record(513, &[7; 4096]);
    map.file.checksum_errors().store(9, SeqCst);
    (MirrorController::new(map, &record, name, 2, Instant::now()), record)
}

#[test]
fn version_1_of_the_state_file_stays_readable() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("db.state");
    let (controller, record) = sample(&path, "db", 2);
    assert!(
        StateFile::open(&path).unwrap().is_none(),
        "it counts only once it has a restart state"
    );
    controller.save_restart_state();
    let written = fs::read(&path).unwrap();
    let words = written.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).enumerate();
    let text: String =
        words.filter(|it| it.1 != 0).map(|(n, word)| format!("{n} {word:x}\n")).collect();
    assert!(
        text == VERSION_1 && written.len() as u64 == FILE_BYTES,
        "its {} bytes are now:\n{text}",
        written.len()
    );

    let file = StateFile::open(&path).unwrap().unwrap();
    let (state, map) =
        (RestartState::read(&file).unwrap(), Arc::new(Map::new(file, Kind::Named, 3)));
    let mut successor = MirrorController::take_over(map.clone(), state, Instant::now());
    successor.append_record(&[DonorIndex(1)]);
    let [sequence, generation] = [6, 2].map(|step| Serial { claim: 3, step });
    assert_eq!(*successor.record(), Record { sequence, generation, ..record });
    assert_eq!(
        successor.donors.select(|donor, _| successor.records.is_in_overlap(donor)),
        [DonorIndex(1)]
    );
    assert!(map.checksums.verify(513, &mut [7; 4096]));
    assert_eq!((map.slab(1).written_pages(), map.checksum_errors()), (1, 9));
}

#[test]
fn the_longest_restart_state_fits() {
    let dir = tempfile::tempdir().unwrap();
    let (controller, _) = sample(&dir.path().join("state"), &"x".repeat(MAX_NAME_CHARS), 300);
    controller.save_restart_state();
    assert_eq!(RestartState::read(&controller.map.file).unwrap().donors.len(), 300);
}

#[test]
fn a_state_file_that_is_damaged_or_from_a_later_release_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("state");
    sample(&path, "db", 2).0.save_restart_state();
    let intact = fs::read(&path).unwrap();
    for (byte, bit, words) in [
        (0, 2, "not a state file"),
        (8, 4, "version 5"),
        (8, 2, "damaged"),
        (20, 2, "damaged"),
        (41, 2, "damaged"),
    ] {
        let mut changed = intact.clone();
        changed[byte] ^= bit;
        fs::write(&path, changed).unwrap();
        assert!(
            StateFile::open(&path).is_err_and(|error| error.to_string().contains(words)),
            "{byte}"
        );
    }
    fs::write(&path, &intact[..1000]).unwrap();
    assert!(StateFile::open(&path).is_err());
}
