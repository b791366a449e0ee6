//! The market scenario with many caches whose reads have Zipf distributions. Their miss ratios
//! under LRU come from Che's approximation.

use fastrand::Rng;

use super::caches::{Market, Workload};
use super::{MIB, Outcome};

const EXPONENTS: [f64; 3] = [0.7, 0.9, 1.1];
const SIZES_MIB: [u32; 4] = [64, 128, 384, 768];
const READS_PER_SECOND: [u32; 5] = [1000, 2000, 4000, 8000, 16_000];
const DONOR_SLABS: usize = 256;
const WARM_UP_SECONDS: u32 = 600;

/// The twelve distributions that workloads have.
pub(super) struct Distributions(Vec<Zipf>);

pub(super) struct Zipf {
    /// For each page, the chance of drawing that page or a lower one, out of 2³².
    cumulative: Vec<u32>,
    /// LRU's miss ratio with each number of slabs, up to the workload's whole footprint.
    pub(super) miss_ratios: Vec<f64>,
}

impl Distributions {
    pub(super) fn new(slab_pages: u32) -> Self {
        Self(
            (0..12)
                .map(|it| Zipf::new(EXPONENTS[it % 3], SIZES_MIB[it % 4] / 2, slab_pages))
                .collect(),
        )
    }

    /// The distribution of workload `number`, and its reads per second.
    pub(super) fn of(&self, number: usize) -> (&Zipf, u32) {
        (&self.0[number % 12], READS_PER_SECOND[number % 5])
    }

    /// The misses per second of workload `number`, with each number of slabs.
    pub(super) fn misses(&self, number: usize) -> Vec<f64> {
        let (zipf, rate) = self.of(number);
        zipf.miss_ratios.iter().map(|ratio| ratio * f64::from(rate)).collect()
    }
}

impl Zipf {
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    fn new(exponent: f64, slabs: u32, slab_pages: u32) -> Self {
        let weights =
            Vec::from_iter((1..=slabs * slab_pages).map(|rank| f64::from(rank).powf(-exponent)));
        let (total, mut sum) = (weights.iter().sum::<f64>(), 0.0);
        let chances = Vec::from_iter(weights.iter().map(|weight| weight / total));
        let cumulative = chances.iter().map(|chance| {
            sum += chance;
            (sum * f64::from(u32::MAX)) as u32
        });
        // Che's approximation: a page is cached if it was read within the last `time` reads, where
        // `time` is just long enough to fill the cache.
        let mut time = 0.0;
        let miss_ratio = |size: u32| loop {
            let absent = chances.iter().map(|chance| (chance, (-chance * time).exp()));
            let (cached, ratio) = absent
                .fold((0.0, 0.0), |sums, (chance, it)| (sums.0 + 1.0 - it, sums.1 + chance * it));
            let room = f64::from(size * slab_pages) - cached;
            if room < 0.01 * f64::from(slab_pages) {
                break ratio;
            }
            time += room / ratio;
        };
        Self {
            cumulative: cumulative.collect(),
            miss_ratios: (0..slabs).map(miss_ratio).chain([0.0]).collect(),
        }
    }

    fn draw(&self, rng: &mut Rng) -> u32 {
        let roll = rng.u32(..).min(self.cumulative[self.cumulative.len() - 1]);
        self.cumulative.partition_point(|&it| it < roll).try_into().unwrap_or(0)
    }
}

/// Runs two caches for each donor, and returns three outcomes: once the market has converged, after
/// the load has shifted, and with a tenth of the donors dead. All sizes and rates are divided by
/// `scale`, which is a power of two.
pub fn many_tenants(donors: u16, scale: u32) -> [Outcome; 3] {
    let (tenants, distributions) = (2 * usize::from(donors), Distributions::new(512 / scale));
    let mut market = Market::new(donors, 2 * DONOR_SLABS as u64 * MIB, tenants, 512 / scale);
    [(0, 0), (2, 0), (2, donors / 10)].map(|(shift, dead)| {
        let numbers = (0..tenants).map(|tenant| (tenant + shift) % tenants);
        let mut workloads = Vec::from_iter(numbers.clone().map(|number| {
            let ((zipf, rate), mut rng) = (distributions.of(number), market.world.rng.fork());
            Workload {
                reads_per_second: rate / scale,
                pages: Box::new(move || zipf.draw(&mut rng)),
            }
        }));
        market.world.donors[..dead.into()].iter_mut().for_each(|donor| donor.crash());
        market.run(WARM_UP_SECONDS, &mut workloads);
        let counts = market.run(60, &mut workloads);

        let (slabs, misses) = (
            usize::from(donors - dead) * DONOR_SLABS,
            Vec::from_iter(numbers.clone().map(|it| distributions.misses(it))),
        );
        let reads: f64 = numbers.map(|number| f64::from(distributions.of(number).1)).sum();
        Outcome {
            even: misses.iter().map(|it| it.get(slabs / tenants).unwrap_or(&0.0)).sum::<f64>()
                / reads,
            market: counts.misses as f64 / counts.reads as f64,
            best: best_convex_split(&misses, slabs) / reads,
            moved: Some(counts.slabs_won as f64 / slabs as f64),
        }
    })
}

/// The least total cost of sharing `total` slabs, where `costs[holder][slabs]` is one holder's
/// cost. Faster than `best_split`, but right only if each further slab saves less than the last.
pub(super) fn best_convex_split(costs: &[Vec<f64>], total: usize) -> f64 {
    let mut savings = Vec::from_iter(
        costs.iter().flat_map(|it| it.array_windows().map(|[less, more]| less - more)),
    );
    savings.sort_by(|one, other| other.total_cmp(one));
    costs.iter().map(|it| it[0]).sum::<f64>() - savings.iter().take(total).sum::<f64>()
}
