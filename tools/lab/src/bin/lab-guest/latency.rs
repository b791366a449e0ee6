//! Sums up the latencies of a benchmark's requests or page faults.

use std::time::Duration;

/// The median and the 99th percentile of `times`, in microseconds. `times` must not be empty.
pub(crate) fn median_and_p99_us(times: &mut [Duration]) -> [f64; 2] {
    times.sort_unstable();
    [50, 99].map(|percent| 1e6 * times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64())
}
