//! Tests of the decisions, on services whose pages are touched in fixed cycles.

use super::*;
use crate::REFAULT_TIME;

const MIB: u64 = 1 << 20;
const BUDGET: f64 = 0.001;
const IDLE_POOL: Terms =
    Terms { ask: Price::ZERO, pool_price: Price::ZERO, cost: 0.5, is_donor: false };
const SHORT_HOST: Terms = Terms { ask: Price::FIRM, ..IDLE_POOL };
const NEVER: u64 = u64::MAX;

/// A service whose memory is in blocks of `MIN_STEP_BYTES`, under a kernel that reclaims those
/// first whose accessed bit is clear, and otherwise goes by address.
struct Service {
    offload: Offload,
    blocks: Vec<Block>,
    stalled: Duration,
    worst_stall: f64,
    is_pinned: bool,
}

#[derive(Clone, Copy)]
struct Block {
    /// The seconds between two touches.
    period: u64,
    /// The second of the first touch.
    offset: u64,
    is_accessed: bool,
    is_offloaded: bool,
}

struct Host {
    services: Vec<Service>,
    start: Instant,
    second: u64,
}

impl Service {
    /// Each part has so many MiB, whose blocks are touched in turn, each once in so many seconds.
    fn of(parts: &[(u64, u64)]) -> Self {
        let blocks = parts.iter().flat_map(|&(mib, period)| {
            let count = mib * MIB / MIN_STEP_BYTES;
            let offset = move |it| if period == NEVER { NEVER } else { it * period / count };
            let block = Block { period, offset: 0, is_accessed: true, is_offloaded: false };
            (0..count).map(move |it| Block { offset: offset(it), ..block })
        });
        let offload = Offload::new(BUDGET);
        Self {
            offload,
            blocks: blocks.collect(),
            stalled: Duration::ZERO,
            worst_stall: 0.0,
            is_pinned: false,
        }
    }

    fn bytes(&self, is_counted: impl Fn(&Block) -> bool) -> u64 {
        self.blocks.iter().filter(|it| is_counted(it)).count() as u64 * MIN_STEP_BYTES
    }

    fn offloaded_mib(&self) -> u64 {
        self.bytes(|it| it.is_offloaded) / MIB
    }

    fn run_and_scan(&mut self, second: u64, now: Instant) {
        for block in self.blocks.iter_mut().filter(|it| second % it.period == it.offset) {
            self.stalled += REFAULT_TIME * 64 * u32::from(block.is_offloaded);
            (block.is_accessed, block.is_offloaded) = (true, false);
        }
        let [resident_bytes, swapped_bytes] =
            [false, true].map(|is_offloaded| self.bytes(|it| it.is_offloaded == is_offloaded));
        self.offload.observe(Usage { resident_bytes, swapped_bytes, stalled: self.stalled }, now);
        self.worst_stall = self.worst_stall.max(self.offload.stall());
        match self.offload.next_scan(now) {
            Some(Scan::Clear) => {
                self.blocks.iter_mut().for_each(|it| it.is_accessed = false);
                self.offload.cleared(now, now);
            }
            Some(Scan::Count) => {
                let idle_bytes = self.bytes(|it| !it.is_accessed && !it.is_offloaded);
                self.offload.counted(idle_bytes, REFAULT_TIME, now, now);
            }
            None => {}
        }
    }

    fn reclaim(&mut self, bytes: u64) {
        let mut resident = Vec::from_iter(self.blocks.iter_mut().filter(|it| !it.is_offloaded));
        resident.sort_by_key(|it| it.is_accessed);
        let blocks =
            if self.is_pinned { 0 } else { usize::try_from(bytes / MIN_STEP_BYTES).unwrap() };
        resident.into_iter().take(blocks).for_each(|it| it.is_offloaded = true);
    }
}

impl Host {
    fn of<const N: usize>(services: [Service; N]) -> Self {
        Self { services: services.into(), start: Instant::now(), second: 0 }
    }

    /// Returns the bytes that were reclaimed in each second.
    fn run(&mut self, seconds: u64, terms: Terms) -> Vec<u64> {
        let step = |_| {
            self.second += 1;
            let now = self.start + Duration::from_secs(self.second);
            self.services.iter_mut().for_each(|it| it.run_and_scan(self.second, now));
            let mut offloads = Vec::from_iter(self.services.iter_mut().map(|it| &mut it.offload));
            let plan = plan_reclaim(&mut offloads, &terms, u64::MAX, now);
            plan.iter().for_each(|&(index, bytes)| self.services[index].reclaim(bytes));
            plan.iter().map(|it| it.1).sum()
        };
        (0..seconds).map(step).collect()
    }
}

#[test]
fn cold_pages_go_in_growing_steps_and_hot_ones_are_never_tried() {
    let mut host = Host::of([Service::of(&[(32, 1), (192, NEVER)])]);
    let steps = Vec::from_iter(host.run(120, IDLE_POOL).into_iter().filter(|&it| it > 0));
    assert!(steps[..4].is_sorted_by(|one, next| 2 * one == *next), "{steps:?}");
    assert!(host.services[0].offloaded_mib() >= 170);
    host.run(7200, SHORT_HOST);
    assert!((188..=190).contains(&host.services[0].offloaded_mib()));
    assert_eq!(host.services[0].stalled, Duration::ZERO);
}

#[test]
fn memory_that_is_added_during_a_long_watch_need_not_wait_for_its_end() {
    let mut host = Host::of([Service::of(&[(32, 1), (16, NEVER)])]);
    host.run(500, Terms { cost: 2.0, ..IDLE_POOL });
    host.services[0].blocks.extend(Service::of(&[(128, NEVER)]).blocks);
    host.run(80, IDLE_POOL);
    assert!(host.services[0].offloaded_mib() > 128);
}

#[test]
fn a_service_that_stalls_each_time_that_it_grows_is_not_watched_for_ever_longer() {
    let mut host = Host::of([Service::of(&[(128, NEVER)])]);
    for step in 1..6 {
        host.run(180, IDLE_POOL);
        assert!(host.services[0].offloaded_mib() > step * 120, "step {step}");
        host.services[0].stalled += Duration::from_secs(1);
        host.run(1, IDLE_POOL);
        host.services[0].blocks.extend(Service::of(&[(128, NEVER)]).blocks);
    }
}

#[test]
fn warm_pages_are_waited_out_whatever_the_price() {
    let mut host = Host::of([Service::of(&[(64, 200), (32, 1), (192, NEVER)])]);
    assert_eq!(host.run(190, SHORT_HOST).iter().sum::<u64>(), 0);
    assert_eq!(host.services[0].offload.activity(), Activity::AtBudget);
    host.run(3600, SHORT_HOST);
    assert!(host.services[0].offloaded_mib() >= 180);
    assert!(host.services[0].worst_stall <= BUDGET);
}

#[test]
fn a_stall_stops_the_reclaim_at_once() {
    let mut host = Host::of([Service::of(&[(32, 1), (1024, NEVER)])]);
    assert!(host.run(38, SHORT_HOST)[37] > 32 * MIB);
    host.services[0].stalled += Duration::from_millis(2);
    let steps = host.run(2, SHORT_HOST);
    assert!(steps[0] == 0 && (1..8 * MIB).contains(&steps[1]), "{steps:?}");

    host.services[0].blocks[128..256].iter_mut().for_each(|it| (it.period, it.offset) = (1, 0));
    assert_eq!(host.run(110, SHORT_HOST).iter().sum::<u64>(), 0);
    host.run(300, SHORT_HOST);
    assert!(host.services[0].offloaded_mib() > 900);
}

#[test]
fn periodic_work_on_all_pages_is_soon_foreseen() {
    let mut service = Service::of(&[(256, 300)]);
    service.blocks.iter_mut().for_each(|it| it.offset = 0);
    let mut host = Host::of([service]);
    assert!(host.run(900, SHORT_HOST).iter().sum::<u64>() > 0);
    assert_eq!(host.run(3600, SHORT_HOST).iter().sum::<u64>(), 0);
}

#[test]
fn pages_that_the_kernel_cannot_take_are_asked_for_ever_more_rarely() {
    let mut host = Host::of([Service { is_pinned: true, ..Service::of(&[(128, NEVER)]) }]);
    host.run(3600, SHORT_HOST);
    assert!(host.run(3600, SHORT_HOST).iter().sum::<u64>() < 2 * 128 * MIB);
    assert_eq!(host.services[0].offload.activity(), Activity::Unmovable);
}

#[test]
fn pages_that_were_freed_since_the_last_count_are_not_asked_for() {
    let mut host = Host::of([Service::of(&[(150, 1), (250, NEVER)])]);
    assert_eq!(host.run(455, Terms { cost: 2.0, ..IDLE_POOL }).iter().sum::<u64>(), 0);
    host.services[0].blocks.truncate(600);
    assert_eq!(host.run(600, SHORT_HOST).iter().sum::<u64>(), 0);
}

#[test]
fn pages_go_only_below_what_their_ram_is_worth_and_the_cheapest_first() {
    let mut offloads = [BUDGET; 2].map(Offload::new);
    let start = Instant::now();
    for (offload, touched_bytes) in offloads.iter_mut().zip([32 << 10, 4 << 10]) {
        offload.observe(Usage { resident_bytes: 64 * MIB, ..Usage::default() }, start);
        offload.cleared(start, start);
        for (seconds, idle_bytes) in [(15, 16 * MIB), (30, 16 * MIB - touched_bytes)] {
            let now = start + Duration::from_secs(seconds);
            offload.counted(idle_bytes, REFAULT_TIME, now, now);
        }
    }
    let prices = offloads.each_ref().map(|it| (it.price().unwrap().seconds() * 1e4).round());
    assert_eq!(prices, [34.0, 4.0]);
    let plan = |terms, room_bytes| {
        let (mut offloads, now) = (offloads.clone(), start + Duration::from_secs(30));
        let plan = plan_reclaim(&mut offloads.each_mut(), &terms, room_bytes, now);
        Vec::from_iter(plan.into_iter().map(|it| it.0))
    };
    assert_eq!(plan(IDLE_POOL, u64::MAX), [1]);
    assert_eq!(plan(SHORT_HOST, u64::MAX), [1, 0]);
    assert_eq!(plan(SHORT_HOST, MIN_STEP_BYTES), [1]);
    assert_eq!(plan(Terms { cost: 2.0, ..IDLE_POOL }, u64::MAX), [0; 0]);
}

#[test]
fn the_highest_price_is_what_the_ram_is_worth_less_what_the_pool_charges() {
    let highest = |ask, pool_price, cost, is_donor| {
        let (ask, pool_price) = (Price::new(ask), Price::new(pool_price));
        let price = Terms { ask, pool_price, cost, is_donor }.highest_price()?;
        Some((price.seconds() * 1000.0).round() / 1000.0)
    };
    assert_eq!(highest(0.0, 0.0, 0.5, false), Some(0.001));
    assert_eq!(highest(0.0, 0.2, 0.5, false), Some(0.001));
    assert_eq!(highest(0.0, 0.2, 0.5, true), Some(0.1));
    assert_eq!(highest(0.4, 0.2, 0.5, true), Some(0.3));
    assert_eq!(highest(0.0, 0.0, 2.0, false), None);
    assert_eq!(highest(0.4, 0.2, 2.0, false), None);
    assert_eq!(highest(0.4, 0.1, 2.0, false), Some(0.1));
    assert_eq!(highest(0.4, 0.0, 2.0, true), None, "two donors would pass memory to and fro");
}
