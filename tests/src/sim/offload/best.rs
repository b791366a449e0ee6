//! The least stall that any placement of the cluster's pages could have.
//!
//! The best placement knows each page's rate, and may use all of each workload's budget. Every
//! stall is convex in the RAM, so the least total equals the greatest value of its Lagrangian dual:
//! each host and each workload does best at some prices, and the prices are searched for. A search
//! that fell short could only make the best look better than it is.

use super::host::{FileWork, Host, RAM_BYTES};
use super::workload::{PAGE, Workload};
use super::{BUDGET, GIB, REFAULT_TIME};

/// Above any price in the model, in seconds of stall per second for a byte.
const MAX_PRICE: f64 = 1.0 / GIB;

/// In seconds per second, for the whole cluster. `cost` is the bytes of the pool for a byte of
/// swap.
pub(super) fn least_stall(hosts: &[Host], cost: f64) -> f64 {
    // A host may lend at the pool's price, so its own RAM is worth at least that.
    let of_host = |host: &Host, pool_price: f64| {
        maximum(pool_price, |price| {
            let offloading = host.workloads.iter().map(|it| offload(it, price - cost * pool_price));
            cache(&host.files, price) - price * host.spare_bytes() + offloading.sum::<f64>()
        })
    };
    maximum(0.0, |pool_price| hosts.iter().map(|host| of_host(host, pool_price)).sum())
}

/// The least of the stall of `files` plus what its page cache takes at `price`.
fn cache(files: &FileWork, price: f64) -> f64 {
    let bytes = files.bytes * (1.0 - price * files.bytes / (2.0 * files.most_stall));
    let bytes = bytes.max(RAM_BYTES / 10.0);
    files.stall(bytes) + price * bytes
}

/// The least of the stall of `workload` less what its offloaded bytes earn at `price`.
fn offload(workload: &Workload, price: f64) -> f64 {
    let (mut stall, mut earned) = (0.0, 0.0);
    for class in workload.classes.iter().rev() {
        let stall_per_byte = class.rate / PAGE * REFAULT_TIME.as_secs_f64();
        if stall_per_byte < price {
            let bytes = class.bytes.min((BUDGET - stall) / stall_per_byte);
            (stall, earned) = (stall + bytes * stall_per_byte, earned + bytes * price);
        }
    }
    stall - earned
}

/// The greatest value of the concave `function`, for a price from `low` up.
fn maximum(mut low: f64, function: impl Fn(f64) -> f64) -> f64 {
    let mut high = MAX_PRICE;
    for _ in 0..40 {
        let [left, right] = [1.0, 2.0].map(|thirds| low + (high - low) * thirds / 3.0);
        (low, high) = if function(left) < function(right) { (left, high) } else { (low, right) };
    }
    function(low)
}
