//! Finds the donors for a new volume, and has them grant its slabs.

use std::net::SocketAddr;

use futures_util::future::{join_all, try_join_all};
use swapmeet_allocator::{Offer, PlacementError, place};
use swapmeet_protocol::{ChannelError, Key, Name, Region, Request, VolumeId};

use super::session::{DonorError, Session};
use super::{CreateError, Spec};
use crate::Geometry;
use crate::map::{DonorIndex, Location};

/// Slabs that donors hold for as long as the sessions last.
pub(super) struct Grants {
    /// By [`DonorIndex`].
    pub(super) sessions: Vec<Session>,
    /// By slab.
    pub(super) locations: Vec<Vec<Location>>,
}

pub(super) async fn gather(spec: &Spec, volume: VolumeId) -> Result<Grants, CreateError> {
    let donors = outside_zone(greet(&spec.join, &spec.key).await?, &spec.zone)?;
    let (mut sessions, slabs) = choose(donors, spec.geometry)?;
    let requests = sessions.iter_mut().enumerate().map(async |(donor, session)| {
        let wanted = (0..slabs.len()).filter(|&slab| slabs[slab].contains(&DonorIndex(donor)));
        let granted = request(session, spec, volume, wanted).await;
        granted.map(Vec::into_iter).map_err(|it| CreateError::Donor(session.donor.name.clone(), it))
    });
    let mut regions = try_join_all(requests).await?;
    let mut locate = |donor: &DonorIndex| {
        regions[donor.0].next().map(|region| Location { donor: *donor, region })
    };
    let locations = slabs.iter().map(|donors| donors.iter().filter_map(&mut locate).collect());
    Ok(Grants { locations: locations.collect(), sessions })
}

/// One session with each donor that answers. A dead one is passed over, but not a mismatched one.
async fn greet(addresses: &[SocketAddr], key: &Key) -> Result<Vec<Session>, CreateError> {
    let answers = join_all(addresses.iter().map(|&address| Session::open(address, key))).await;
    let (mut sessions, mut absent) = (Vec::<Session>::new(), Vec::new());
    for (&address, answer) in addresses.iter().zip(answers) {
        match answer {
            Ok(new) if sessions.iter().any(|it| it.donor.incarnation == new.donor.incarnation) => {}
            Ok(new) => sessions.push(new),
            Err(DonorError::Channel(ChannelError::WrongKey)) => {
                return Err(CreateError::WrongKey(address));
            }
            Err(error @ DonorError::Channel(ChannelError::Version(_))) => {
                return Err(CreateError::Version(address, error));
            }
            Err(error) => absent.push(format!("{address}: {error}")),
        }
    }
    if sessions.is_empty() {
        return Err(CreateError::NoAnswer(absent.join("; ")));
    }
    absent.iter().for_each(|absent| log::warn!("going on without {absent}"));
    Ok(sessions)
}

fn outside_zone(sessions: Vec<Session>, zone: &Name) -> Result<Vec<Session>, CreateError> {
    let (inside, outside): (Vec<_>, Vec<_>) =
        sessions.into_iter().partition(|session| session.donor.zone == *zone);
    if outside.is_empty() {
        return Err(CreateError::OwnZone(zone.clone()));
    }
    for Session { donor, .. } in inside {
        log::info!("going on without donor {}: swap never goes to its own zone", donor.name);
    }
    Ok(outside)
}

/// The donors that get any slabs, and for each slab those that get it.
fn choose(
    sessions: Vec<Session>,
    geometry: Geometry,
) -> Result<(Vec<Session>, Vec<Vec<DonorIndex>>), CreateError> {
    let offer = |Session { donor, .. }: &Session| Offer {
        zone: donor.zone.clone(),
        free_slabs: donor.free_bytes / geometry.slab_bytes(),
    };
    let offers: Vec<_> = sessions.iter().map(offer).collect();
    let copies = geometry.copies();
    let placement =
        place(&offers, geometry.slabs() as u64, copies.into()).map_err(|error| match error {
            PlacementError::TooFewDonors => {
                CreateError::TooFewDonors { copies, donors: offers.len() }
            }
            PlacementError::TooSmall { room_slabs } => CreateError::PoolTooSmall {
                room_bytes: room_slabs * geometry.slab_bytes(),
                size_bytes: geometry.bytes(),
                copies,
            },
        })?;
    if placement.shares_zones {
        log::warn!("too few zones have room, so losing one zone could lose data");
    }
    let (used, sessions): (Vec<_>, Vec<_>) = (sessions.into_iter().enumerate())
        .filter(|(offer, _)| placement.slabs.iter().any(|slab| slab.contains(offer)))
        .unzip();
    let renumber = |offer: &usize| DonorIndex(used.partition_point(|other| other < offer));
    Ok((sessions, placement.slabs.iter().map(|slab| slab.iter().map(renumber).collect()).collect()))
}

async fn request(
    session: &mut Session,
    spec: &Spec,
    volume: VolumeId,
    slabs: impl Iterator<Item = usize>,
) -> Result<Vec<Region>, DonorError> {
    session.tell(Request::Open { volume, name: spec.name.clone() }).await?;
    let mut regions = Vec::new();
    for slab in slabs {
        let number = slab.try_into().unwrap_or(u32::MAX);
        regions.push(session.grant(volume, number, spec.geometry.bytes_of(slab)).await?);
    }
    Ok(regions)
}
