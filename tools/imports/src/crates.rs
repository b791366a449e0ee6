//! The rules for dependencies between the workspace's crates. Dev-dependencies count too.

use cargo_metadata::Metadata;

use crate::graph::Graph;

/// The directory that holds one crate for each layout.
const LAYOUTS: &str = "layouts";
/// The directories of the front ends.
const FRONT_ENDS: [&str; 2] = ["nbd-target", "ublk-target"];

/// Returns a message for each cycle of crates and each forbidden dependency on a layout.
pub(crate) fn check(workspace: &Metadata) -> Vec<String> {
    let mut graph = Graph::default();
    for package in &workspace.packages {
        for dependency in package.dependencies.iter().filter(|each| each.path.is_some()) {
            let reason = format!("{} lists {}", package.manifest_path, dependency.name);
            graph.add(&package.name, &dependency.name, reason);
        }
    }
    let mut violations: Vec<_> =
        graph.cycles().iter().map(|cycle| format!("crate cycle: {cycle}")).collect();

    // An empty directory is a violation, or else moving a crate would turn its rule off unnoticed.
    let mut crates_under = |directory: &str| {
        let path = workspace.workspace_root.join(directory);
        let found = workspace.packages.iter().filter(|each| each.manifest_path.starts_with(&path));
        let names: Vec<_> = found.map(|package| package.name.as_str()).collect();
        if names.is_empty() {
            violations.push(format!("found no crate to check under {directory}/"));
        }
        names
    };
    let layouts = crates_under(LAYOUTS);
    let front_ends = FRONT_ENDS.map(crates_under).concat();

    for (kind, crates) in [("layout", &layouts), ("front end", &front_ends)] {
        for from in crates {
            let others = layouts.iter().filter(|&layout| layout != from);
            for route in others.filter_map(|layout| graph.route(from, layout)) {
                let route = graph.describe(&route);
                violations.push(format!("a {kind} depends on a layout: {route}"));
            }
        }
    }
    violations
}
