//! A directed graph of names, with searches for routes and cycles.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

#[derive(Default)]
pub(crate) struct Graph {
    /// For each node, the nodes that it points to, each with a line that says why.
    edges: BTreeMap<String, BTreeMap<String, String>>,
}

impl Graph {
    /// Adds an edge. An edge that is added twice keeps its first `reason`.
    pub(crate) fn add(&mut self, from: &str, to: &str, reason: String) {
        self.edges.entry(from.to_owned()).or_default().entry(to.to_owned()).or_insert(reason);
    }

    /// The nodes of a shortest route that has at least one edge, with both of its ends.
    pub(crate) fn route<'a>(&'a self, from: &'a str, to: &str) -> Option<Vec<&'a str>> {
        let mut seen = BTreeSet::new();
        let mut routes = VecDeque::from([(from, vec![from])]);
        while let Some((last, route)) = routes.pop_front() {
            for next in self.edges.get(last).into_iter().flat_map(BTreeMap::keys) {
                let longer = [&route[..], &[next]].concat();
                if next == to {
                    return Some(longer);
                }
                if seen.insert(next) {
                    routes.push_back((next, longer));
                }
            }
        }
        None
    }

    /// Describes a shortest cycle through each node that is on one, without repeats.
    pub(crate) fn cycles(&self) -> Vec<String> {
        let mut seen = BTreeSet::new();
        let cycles = self.edges.keys().filter_map(|node| self.route(node, node));
        cycles
            .filter(|cycle| seen.insert(BTreeSet::from_iter(cycle.clone())))
            .map(|cycle| self.describe(&cycle))
            .collect()
    }

    /// Formats a route as `a -> b -> c`, followed by the reason for each edge.
    pub(crate) fn describe(&self, route: &[&str]) -> String {
        let reasons = route.windows(2).map(|edge| &self.edges[edge[0]][edge[1]]);
        reasons.fold(route.join(" -> "), |text, reason| format!("{text}\n    {reason}"))
    }
}
