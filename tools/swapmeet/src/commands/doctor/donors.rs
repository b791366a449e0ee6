//! What `swapmeet doctor` checks of each donor: its key, version, MTU and round-trip time.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use socket2::SockRef;
use swapmeet_cli::PoolFlags;
use swapmeet_cli::key_file::KeyFileError;
use swapmeet_daemon::access;
use swapmeet_host::interface_with;
use swapmeet_protocol::{
    Bytes, ChannelError, DonorError, DonorInfo, Request, Route, Session, Version,
};
use swapmeet_volume::{Access, Pool, PoolStatus, Seed};
use tokio::time::timeout;

use super::{Finding, quoted, rotation};
use crate::{health, output};

/// How many donors are checked at a time.
const AT_ONCE: usize = 8;
/// How many requests are timed for each donor.
const TRIPS: usize = 9;
/// A donor whose round trip takes longer than this is reported as slower than a disk.
const SLOW_ROUND_TRIP: Duration = Duration::from_millis(2);
const CONNECT_DEADLINE: Duration = Duration::from_secs(2);
/// The size of the IP and TCP headers, with TCP timestamps, for IPv4 and for IPv6. A connection's
/// MSS plus these is its MTU.
const HEADER_BYTES: [u32; 2] = [52, 72];
/// An MTU that is inferred from the MSS is trusted only below this. On loopback, the TCP window
/// limits a segment before the MTU does.
const LARGEST_MTU: u32 = 9216;

pub(super) async fn check_all(flags: &PoolFlags) -> Vec<Finding> {
    if flags.join.is_empty() {
        return vec![Finding::warning("pool", "no donor is named", "swapmeet doctor --join node1")];
    }
    let unknown = flags.join.iter().filter_map(|it| Some((it, it.resolve().err()?)));
    let mut findings = Vec::from_iter(unknown.map(|(address, error)| {
        Finding::problem(address, error, format!("getent hosts {}", quoted(address.host())))
    }));
    let access = match access::required(flags) {
        Ok(access) => access,
        // `host.rs` already reports a bad key file.
        Err(error) if error.is::<KeyFileError>() => return findings,
        Err(error) => {
            findings.push(Finding::problem("pool", format!("{error:#}"), "ip address"));
            return findings;
        }
    };
    let status = async { Pool::find(access.clone()).await?.status().await };
    // If the pool cannot be reached, the check of each donor below reports why.
    let status: PoolStatus = status.await.unwrap_or_default();
    let listed = Vec::from_iter(status.donors.iter().map(|donor| donor.address));
    // A name may have several addresses, of which a donor listens on one.
    let is_among =
        |seed: &Seed, all: &[SocketAddr]| seed.addresses.iter().any(|it| all.contains(it));
    let unlisted = access.join.iter().filter(|seed| !is_among(seed, &listed));
    let (departed, unknown): (Vec<_>, Vec<_>) =
        unlisted.partition(|seed| is_among(seed, &status.departed));
    findings.extend(departed.iter().map(|seed| {
        let fix = "sudoedit /etc/swapmeet/config.toml  # and take it out of join";
        Finding::warning(format!("donor {}", seed.name), "it has left the pool", fix)
    }));
    let unlisted = unknown.iter().flat_map(|seed| &seed.addresses);
    let donors = BTreeSet::from_iter(unlisted.chain(&listed).copied());
    let key = quoted(flags.key_file.path_or_default().display());
    let checks =
        stream::iter(donors).map(|donor| check_donor(&access, donor, &key)).buffered(AT_ONCE);
    findings.extend(checks.collect::<Vec<_>>().await);
    findings.extend(rotation::check(&access.keys.borrow(), &status, &key));
    if let bytes @ 1.. = status.totals.repair_shortfall_bytes {
        let text = format!("it lacks {} of the room to repair the death of a donor", Bytes(bytes));
        findings.push(Finding::warning("pool", text, "sudo swapmeet lend DONOR SIZE"));
    }
    let problems = health::in_pool(&status).into_iter();
    findings.extend(problems.map(|it| Finding::of_volume(it, "sudo swapmeet pool")));
    findings
}

async fn check_donor(access: &Access, address: SocketAddr, key: &str) -> Finding {
    let (subject, host) = (format!("donor {address}"), address.ip());
    let (session, trip) = match measure(access, address).await {
        Ok(measured) => measured,
        Err(error) => {
            let fix = match error {
                DonorError::Channel(ChannelError::WrongKey) => {
                    format!(
                        "sudo scp -p '[{host}]:/etc/swapmeet/key' {key}  # if that is the pool's"
                    )
                }
                DonorError::Channel(ChannelError::Version(_)) => {
                    "sudo apt install ./swapmeet_*.deb  # on whichever is older".to_owned()
                }
                _ => format!(
                    "ssh {host} sudo systemctl start swapmeet-memserver  # and open port {}",
                    address.port()
                ),
            };
            return Finding::problem(subject, error, fix);
        }
    };
    let (name, time) = (&session.donor.identity.name, output::time(trip.as_secs_f64()));
    let link = mtus(session.route).await;
    let mtu = link.as_ref().map(|(_, [ours, _])| format!(", at an MTU of {ours},"));
    let text = format!(
        "{name} has this key and protocol version {}. It answers{} in {time}",
        session.route.version,
        mtu.unwrap_or_default()
    );
    match link {
        Some((interface, [ours, theirs])) if theirs < ours => Finding::warning(
            subject,
            format!("{text}. Its own MTU is {theirs}, and RDMA needs the same at both ends"),
            format!("sudo ip link set {} mtu {theirs}  # or raise it there", quoted(interface)),
        ),
        _ if session.route.version < Version::NEWEST => Finding::warning(
            subject,
            format!("{text}. It works, but runs an older release than this host"),
            format!("ssh {host} sudo apt install ./swapmeet_*.deb  # and restart its memserver"),
        ),
        _ if trip > SLOW_ROUND_TRIP => Finding::warning(
            subject,
            format!("{text}, which is slower than a disk"),
            format!("sudo swapmeet drain {address}  # if the others are nearer"),
        ),
        _ => Finding::fine(subject, text),
    }
}

/// Opens a session with `donor`, and returns it with the median round-trip time of a request.
async fn measure(access: &Access, donor: SocketAddr) -> Result<(Session, Duration), DonorError> {
    let (mut session, mut trips) = (access.open(donor).await?, [Duration::ZERO; TRIPS]);
    for trip in &mut trips {
        let start = Instant::now();
        session.ask::<DonorInfo>(Request::Describe).await?;
        *trip = start.elapsed();
    }
    trips.sort();
    Ok((session, trips[TRIPS / 2]))
}

/// Returns this host's interface to a donor, with that interface's MTU and the lower of the two
/// hosts' MTUs. The lower one is inferred from a TCP connection's MSS, which both ends agree on.
async fn mtus(route: Route) -> Option<(String, [u32; 2])> {
    let interface = interface_with(route.local.ip())?;
    let ours = fs::read_to_string(format!("/sys/class/net/{interface}/mtu")).ok()?;
    let ours: u32 = ours.trim().parse().ok()?;
    let stream = timeout(CONNECT_DEADLINE, route.connect()).await.ok()?.ok()?;
    let agreed =
        SockRef::from(&stream).tcp_mss().ok()? + HEADER_BYTES[usize::from(route.remote.is_ipv6())];
    Some((interface, [ours, if agreed < LARGEST_MTU { agreed } else { ours }]))
}
