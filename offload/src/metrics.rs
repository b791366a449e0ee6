//! The daemon's Prometheus metrics.

use swapmeet_cli::metrics::Page;

use crate::report::{CgroupReport, CgroupState, Report};

pub(crate) fn page(report: &Report) -> Page {
    let mut page = Page::default();
    let Report { paused, stall_budget, freed_bytes, held_bytes, saved_bytes, .. } = report;
    for (name, help, value) in [
        (
            "swapmeet_offload_paused",
            "1 while nothing can be offloaded.",
            Some(paused.is_some().into()),
        ),
        (
            "swapmeet_offload_stall_budget",
            "The share of time that a cgroup may stall.",
            Some(*stall_budget),
        ),
        (
            "swapmeet_offload_freed_bytes",
            "The RAM that is in the pool instead.",
            Some(*freed_bytes as f64),
        ),
        ("swapmeet_offload_held_bytes", "What swap holds of the pool.", Some(*held_bytes as f64)),
        (
            "swapmeet_offload_saved_bytes",
            "The RAM freed less the pool held.",
            Some(*saved_bytes as f64),
        ),
        ("swapmeet_offload_highest_price", "The price up to which pages go.", report.highest_price),
    ] {
        value.into_iter().for_each(|value| page.add((name, help), &[], value));
    }
    report.cgroups.iter().for_each(|cgroup| describe(&mut page, cgroup));
    page
}

fn describe(page: &mut Page, report: &CgroupReport) {
    let CgroupReport { resident_bytes, offloaded_bytes, stall, stalled_seconds, price, .. } =
        *report;
    let cgroup = ("cgroup", report.name.as_str());
    for state in CgroupState::ALL {
        let labels = [cgroup, ("state", &state.to_string())];
        let heading = ("swapmeet_cgroup_state", "Which state it is in.");
        page.add(heading, &labels, (report.state == state).into());
    }
    for (name, help, value) in [
        ("swapmeet_cgroup_resident_bytes", "Its RAM.", Some(resident_bytes as f64)),
        (
            "swapmeet_cgroup_offloaded_bytes",
            "What it has only in swap.",
            Some(offloaded_bytes as f64),
        ),
        ("swapmeet_cgroup_stall", "The share of the last minute that it stalled.", Some(stall)),
        (
            "swapmeet_cgroup_stalled_seconds_total",
            "How long it has stalled.",
            Some(stalled_seconds),
        ),
        ("swapmeet_cgroup_price", "The stall that its next GiB would cause.", price),
    ] {
        value.into_iter().for_each(|value| page.add((name, help), &[cgroup], value));
    }
}
