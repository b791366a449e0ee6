//! Shows what offloading does and saves, for `status` and `top`.

use swapmeet_offload::{CgroupReport, Report};
use swapmeet_protocol::Bytes;

use crate::output;

/// A table of the cgroups, and lines that say what the host saves and why anything waits.
pub(crate) fn describe(report: &Report) -> String {
    let row = |cgroup: &CgroupReport| {
        [
            cgroup.name.clone(),
            cgroup.state.to_string(),
            Bytes(cgroup.resident_bytes).to_string(),
            Bytes(cgroup.offloaded_bytes).to_string(),
            percent(cgroup.stall),
            cgroup.price.map_or("-".to_owned(), output::price),
        ]
    };
    let header = ["CGROUP", "STATE", "RESIDENT", "OFFLOADED", "STALL", "PRICE"];
    let mut lines = vec![output::table(header, report.cgroups.iter().map(row))];
    let [freed, held, difference] =
        [report.freed_bytes, report.held_bytes, report.saved_bytes.unsigned_abs()].map(Bytes);
    let outcome = if report.saved_bytes < 0 { "loses" } else { "gains" };
    lines.push(format!(
        "Offloading has freed {freed}, and swap holds {held} of the pool, so the cluster {outcome} \
         {difference}. The stall budget is {}.",
        percent(report.stall_budget)
    ));
    if report.saved_bytes < 0 {
        lines.push("Swap holds the room for its --size, however little it stores.".to_owned());
    }
    lines.extend(report.paused.iter().map(|reason| format!("Offloading is paused: {reason}.")));
    for CgroupReport { name, reason, .. } in &report.cgroups {
        lines.extend(reason.iter().map(|reason| format!("{name} is not offloaded now: {reason}.")));
    }
    lines.join("\n")
}

fn percent(share: f64) -> String {
    format!("{:.3}%", share * 100.0)
}
