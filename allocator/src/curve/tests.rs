//! The estimated miss-ratio curve, and the prices from it, against workloads with known curves.

use fastrand::Rng;
use swapmeet_protocol::Price;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// Feeds `sampler` 100,000 reads a second for `seconds`, and returns the final curve.
fn run(sampler: &mut Sampler, seconds: u32, mut next: impl FnMut() -> u32) -> Curve {
    let second = |_| {
        (0..100_000).for_each(|_| sampler.record(next(), true));
        sampler.pass(SECOND)
    };
    (0..seconds).map(second).fold(Curve::default(), |_, curve| curve)
}

#[test]
fn a_stack_tells_exact_depths() {
    let (mut stack, mut exact, mut rng) = (Stack::new(), Vec::new(), Rng::with_seed(1));
    for _ in 0..60_000 {
        let key = rng.u32(..30_000) >> rng.u8(..3) << 7;
        let index =
            exact.iter().rposition(|&it| it == key).inspect(|&index| _ = exact.remove(index));
        assert_eq!(stack.touch(key), index.map(|it| exact.len() - it).filter(|&it| it < DEPTH));
        exact.push(key);
    }
}

#[test]
fn the_curve_follows_a_workload_from_one_size_to_another_in_a_mebibyte() {
    const { assert!(Sampler::MAX_BYTES <= 1 << 20) };
    let (mut sampler, mut rng) = (Sampler::new(u64::MAX), Rng::with_seed(2));
    // Under uniform reads, LRU hits in proportion to its size.
    for (pages, seconds) in [(150_000, 100), (5000, 200)] {
        let curve = run(&mut sampler, seconds, || rng.u32(..pages));
        for quarters in 1..=4 {
            let found = curve.miss_ratio((pages * quarters / 4).into());
            assert!((found - f64::from(4 - quarters) / 4.0).abs() < 0.04, "{pages}: {found}");
        }
    }
}

#[test]
fn every_slab_up_to_a_cliff_has_the_same_price_and_idleness_has_none() {
    let (mut sampler, mut pages) = (Sampler::new(1 << 20), (0..51_200).cycle());
    let curve = run(&mut sampler, 40, || pages.next().unwrap());
    let price = |curve, slabs| Valuation::new(curve, SECOND / 10_000, 512, 2048).price_of(slabs);
    // A cache of 200 MiB saves 10 seconds of stall per second, which is about 50 for a GiB.
    assert!((48.0..52.0).contains(&price(&curve, 1).seconds()));
    assert_eq!([100, 110].map(|it| price(&curve, it)), [price(&curve, 1), Price::LEAST]);
    assert!(price(&sampler.pass(30 * SECOND), 1).seconds() < 1.0);
}
