//! What `swapmeet doctor` says of the pool's keys: which step of changing them is safe next.
//!
//! A step is safe once every donor and borrower has taken the one before it. That goes by what the
//! daemons have in memory, and not by their files.

use std::collections::BTreeSet;

use swapmeet_protocol::{FIRST_RELEASE, Fingerprint, Keyring, Name};
use swapmeet_volume::{DonorState, PoolStatus};

use super::Finding;

const SUBJECT: &str = "key rotation";

/// A donor, or the borrower of a volume.
struct Daemon<'a> {
    label: String,
    release: Option<&'a Name>,
    /// The keys that it accepts, the one in use first.
    keys: &'a [Fingerprint],
}

/// Compares this host's `keys`, from the file at `path`, with those of the daemons in `pool`.
pub(super) fn check(keys: &Keyring, pool: &PoolStatus, path: &str) -> Vec<Finding> {
    if keys.is_public() || pool.donors.is_empty() {
        return Vec::new();
    }
    let broken = pool.donors.iter().filter(|it| it.is_key_file_broken).map(|donor| {
        let text = "it cannot read its key file, so it could not start again";
        let fix = format!("sudo scp -p {path} '[{}]:/etc/swapmeet/key'", donor.address.ip());
        Finding::problem(format!("donor {}", donor.name), text, fix)
    });
    broken.chain([next_step(keys, pool, path)]).collect()
}

fn next_step(keys: &Keyring, pool: &PoolStatus, path: &str) -> Finding {
    let (daemons, own) = (daemons(pool), keys.fingerprints());
    let [in_use, newest] = [keys.in_use(), keys.newest()].map(|it| it.fingerprint());
    let those = |test: &dyn Fn(&Daemon<'_>) -> bool| {
        Vec::from_iter(daemons.iter().filter(|it| test(it)).map(|it| it.label.clone()))
    };
    let known =
        |test: &dyn Fn(&[Fingerprint]) -> bool| those(&|it| !it.keys.is_empty() && test(it.keys));
    let connections = pool.donors.iter().flat_map(|it| &it.connections).filter(|it| it.1 != in_use);
    let connected = BTreeSet::from_iter(connections.map(|(host, _)| host.to_string()));
    let (step, mut obstacles) = if in_use != newest {
        (
            "--promote",
            vec![(format!("do not accept key {newest} yet"), known(&|it| !it.contains(&newest)))],
        )
    } else if own.len() > 1 {
        let behind = known(&|it| it[0] != in_use);
        let connected = Vec::from_iter(connected.into_iter().filter(|_| behind.is_empty()));
        (
            "--retire",
            vec![
                (format!("do not use key {in_use} yet"), behind),
                ("are still connected by another key".to_owned(), connected),
            ],
        )
    } else {
        ("--add", vec![("have other keys than this host".to_owned(), known(&|it| it != own))])
    };
    let is_old = |it: &Daemon<'_>| it.release.is_some_and(|it| it.as_str() == FIRST_RELEASE);
    obstacles.push(("run a release that cannot change keys".to_owned(), those(&is_old)));
    obstacles.push(("cannot be asked".to_owned(), those(&|it| it.release.is_none())));
    obstacles.retain(|(_, who)| !who.is_empty());
    let reasons = obstacles.iter().map(|(what, who)| format!("these {what}: {}", who.join(", ")));
    let mut reasons = Vec::from_iter(reasons);
    if reasons.is_empty() {
        reasons.extend(pool.partial.clone());
    }

    let is_under_way =
        own.len() > 1 || daemons.iter().any(|it| !it.keys.is_empty() && it.keys != own);
    let command = format!("swapmeet keygen {path} {step}");
    match (reasons.is_empty(), is_under_way) {
        (true, false) => Finding::fine(
            SUBJECT,
            format!("every daemon has only key {in_use}. To change it, {step} is safe"),
        ),
        (true, true) => Finding::warning(
            SUBJECT,
            format!("it is under way, and {step} is safe"),
            format!("sudo {command}"),
        ),
        (false, false) => Finding::fine(
            SUBJECT,
            format!("none is under way. {step} must wait, because {}", reasons.join("; ")),
        ),
        (false, true) => Finding::warning(
            SUBJECT,
            format!("it is under way, and {step} must wait, because {}", reasons.join("; ")),
            format!(
                "sudo scp -p {path} HOST:/etc/swapmeet/key  # from the host that is furthest on"
            ),
        ),
    }
}

fn daemons(pool: &PoolStatus) -> Vec<Daemon<'_>> {
    let donors = pool.donors.iter().map(|it| Daemon {
        label: format!("donor {}", it.name),
        release: it.version.as_ref().filter(|_| it.state != DonorState::Down),
        keys: &it.keys,
    });
    let borrowers = pool.volumes.iter().filter_map(|it| {
        let label = format!("the borrower of {} on {}", it.name, it.host.as_ref()?);
        Some(Daemon { label, release: it.version.as_ref(), keys: &it.keys })
    });
    donors.chain(borrowers).collect()
}
