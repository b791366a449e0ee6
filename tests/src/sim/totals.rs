//! Tests of what `swapmeet pool` says about a pool of 600 donors, by the real commands and ledgers.

use fastrand::Rng;
use swapmeet_protocol::{Name, Request, Serial, Usage, VolumeId};
use swapmeet_volume::{Geometry, Pool, PoolStatus, Spec};

use super::VOLUME_BYTES;
use super::donor::Path;
use super::worker::Machine;
use super::world::World;

const DONORS: u16 = 600;
const VOLUMES: u8 = 30;
const MIB: u64 = 1 << 20;

/// Makes volumes of two copies, the nth of which stores n MiB. Every tenth donor lends 32 MiB, and
/// the others 28 MiB.
async fn filled_pool() -> (World, Machine) {
    let mut world = World::new(Rng::with_seed(1), None, DONORS, 1);
    for donor in 0..usize::from(DONORS) {
        world.start_donor(donor, if donor % 10 == 0 { 32 * MIB } else { 28 * MIB });
    }
    let machine = Machine::new(0, 0, true, &world);
    for number in 1..=VOLUMES {
        let (volume, geometry) =
            (VolumeId([number; 16]), Geometry::new(VOLUME_BYTES, None, 2).unwrap());
        let spec =
            Spec { name: Name::lossy(&format!("v{number}")), ..machine.spec(volume, geometry) };
        world
            .complete(async { Pool::find(machine.access.clone()).await?.create(&spec).await })
            .await
            .unwrap();
        let usage =
            Usage { owner: Name::lossy("host"), stored_bytes: Some(u64::from(number) * MIB) };
        let report = Request::Report { volume, generation: Serial::default(), usage };
        world.donors.iter_mut().for_each(|donor| drop(donor.answer(report.clone())));
    }
    (world, machine)
}

async fn status(world: &mut World, machine: &Machine) -> PoolStatus {
    world
        .complete(async { Pool::find(machine.access.clone()).await?.status().await })
        .await
        .unwrap()
}

#[test]
fn the_totals_of_600_donors_are_right_and_no_volume_is_left_out_unsaid() {
    super::runtime::in_virtual_time(async {
        let (mut world, machine) = filled_pool().await;
        let whole = status(&mut world, &machine).await;
        let totals = &whole.totals;
        assert_eq!((whole.donors.len(), whole.volumes.len(), &whole.partial), (600, 30, &None));
        let bytes = [totals.lend_bytes, totals.held_bytes, totals.free_bytes];
        assert_eq!(bytes, [17_040, 960, 16_080].map(|it| it * MIB));
        assert_eq!(totals.stored_bytes, (1..=30).sum::<u64>() * MIB);
        // At worst the larger donors die first, and the volumes then need 35 of the others.
        assert_eq!(totals.can_lose, 565);

        let mut omissions = 0;
        for share in [0.002, 0.1, 0.5, 0.9] {
            for donor in &mut world.donors {
                donor.paths[0] = if world.rng.f32() < share { Path::CUT } else { Path::OPEN };
            }
            let cut = world.donors.iter().filter(|it| it.paths[0] == Path::CUT).count();
            let answer = status(&mut world, &machine).await;
            assert_eq!(answer.partial.is_some(), cut > 0);
            assert!(
                answer.totals.can_lose <= 565usize.saturating_sub(cut) || answer.volumes.len() < 30
            );
            omissions += 30 - answer.volumes.len();
        }
        assert!(omissions > 0, "no volume was ever out of reach");
    });
}
