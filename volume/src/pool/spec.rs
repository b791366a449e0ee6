//! Describes a volume that is to be created, and places a mirrored one's slabs.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use swapmeet_allocator::{Offer, Placement, PlacementError, place};
use swapmeet_protocol::{DonorInfo, Kind, Layout, Name, VolumeId};

use crate::error::VolumeError;
use crate::geometry::Geometry;

/// The description of a volume that is to be created.
pub struct Spec {
    /// The new volume's id, which no other volume may have had.
    pub volume: VolumeId,
    /// The volume's name in the pool.
    pub name: Name,
    /// The volume's size, slab size and number of copies.
    pub geometry: Geometry,
    /// The layout that the volume's record will name.
    pub layout: Layout,
    /// How many bytes at the start of the volume get slabs now. That is the whole volume, except
    /// for swap that may grow.
    pub base_bytes: u64,
    /// The borrower's zone.
    pub zone: Name,
    /// How long the borrower of swap may be silent before donors may take its memory back. `None`
    /// means no limit.
    pub lease: Option<Duration>,
    /// The bytes that donors have granted so far, counting every copy. It drives a progress bar.
    pub granted_bytes: Arc<AtomicU64>,
}

/// What every new volume has, whatever its layout.
pub struct NewVolume {
    /// The new volume's id, which no other volume may have had.
    pub volume: VolumeId,
    /// The volume's name in the pool.
    pub name: Name,
    /// What the volume is for.
    pub kind: Kind,
    /// The borrower's zone.
    pub zone: Name,
    /// How long the borrower may be silent before donors may take the volume's memory back. `None`
    /// means no limit.
    pub lease: Option<Duration>,
    /// The bytes that donors have granted so far. It drives a progress bar.
    pub granted_bytes: Arc<AtomicU64>,
}

/// The slabs that a layout has chosen for a new volume.
pub struct FirstSlabs {
    /// The size of the volume's device.
    pub size_bytes: u64,
    /// The part of `size_bytes` that is always usable.
    pub base_bytes: u64,
    /// The layout that the volume's record will name.
    pub layout: Layout,
    /// For each slab from number 0 on: its size, and the donors that get a copy of it, as indices
    /// into the list that the layout chose from.
    pub slabs: Vec<(u64, Vec<usize>)>,
    /// How many slabs the record lists. Those after `slabs` are vacant.
    pub slab_count: usize,
    /// True if the loss of one zone could lose data.
    pub shares_zones: bool,
}

impl Spec {
    pub(super) fn new_volume(&self, kind: Kind) -> NewVolume {
        let (name, zone, granted_bytes) =
            (self.name.clone(), self.zone.clone(), self.granted_bytes.clone());
        NewVolume { volume: self.volume, name, kind, zone, lease: self.lease, granted_bytes }
    }

    /// Decides which of `donors` get the copies of each slab. Swap never goes to a donor in the
    /// borrower's own zone.
    pub(super) fn place(
        &self,
        kind: Kind,
        donors: &[&DonorInfo],
    ) -> Result<FirstSlabs, VolumeError> {
        let (geometry, copies) = (self.geometry, self.geometry.copies());
        let offer = |donor: &&DonorInfo| Offer::of(donor, geometry.slab_bytes(), &self.zone);
        let (places, offers): (Vec<_>, Vec<_>) = (donors.iter().map(offer).enumerate())
            .filter(|(_, offer)| kind != Kind::Swap || !offer.is_last_resort)
            .unzip();
        let placement =
            place(&offers, geometry.slabs_of(0..self.base_bytes).len() as u64, copies.into());
        let Placement { slabs, shares_zones } = placement.map_err(|error| match error {
            _ if offers.is_empty() => VolumeError::OwnZone(self.zone.clone()),
            PlacementError::TooFewDonors => {
                VolumeError::TooFewDonors { copies, donors: offers.len() }
            }
            PlacementError::TooSmall { room_slabs } => VolumeError::PoolTooSmall {
                room_bytes: room_slabs * geometry.slab_bytes(),
                size_bytes: self.base_bytes,
                copies,
            },
        })?;
        let describe = |(slab, offers): (usize, &Vec<usize>)| {
            (geometry.bytes_of(slab), offers.iter().map(|&offer| places[offer]).collect())
        };
        Ok(FirstSlabs {
            size_bytes: geometry.bytes(),
            base_bytes: self.base_bytes,
            layout: self.layout.clone(),
            slabs: slabs.iter().enumerate().map(describe).collect(),
            slab_count: geometry.slabs(),
            shares_zones,
        })
    }
}
