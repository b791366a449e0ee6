//! Finds sibling modules that import each other in a cycle.
//!
//! A module counts together with its submodules, so a path from `a::x` to `b::y` is an edge from
//! `a` to `b`. A path between a module and its own ancestor or descendant is no edge. An import in
//! an ancestor is followed to its source: if the root has `use b::B`, then `crate::B` leads to `b`.

use crate::graph::Graph;
use crate::parse::{ModuleTree, Segments};

/// Describes the cycles between siblings, at every level of `tree`.
pub(crate) fn cycles(tree: &ModuleTree) -> Vec<String> {
    let mut graph = Graph::default();
    for (user, module) in tree {
        let imports = module.imports.iter().map(|(_, path)| path).chain(&module.globs);
        let inline = module.inline_paths.iter().map(|path| (path, false));
        for (path, may_be_module) in imports.map(|path| (path, true)).chain(inline) {
            let mut resolver = Resolver { tree, user, in_progress: Vec::new() };
            for target in resolver.resolve(user, path, may_be_module) {
                // The siblings are where the two modules' paths first differ.
                let target = target.module;
                if let Some(fork) = user.iter().zip(&target).position(|(a, b)| a != b) {
                    let reason = format!("{} uses {}", user.join("::"), path.join("::"));
                    graph.add(&user[..=fork].join("::"), &target[..=fork].join("::"), reason);
                }
            }
        }
    }
    graph.cycles()
}

/// Where a path leads.
struct Target {
    module: Segments,
    /// True if the path names `module` itself, and false if it names something in `module`.
    is_module: bool,
}

/// Resolves the paths that the module `user` mentions.
struct Resolver<'a> {
    tree: &'a ModuleTree,
    user: &'a [String],
    /// The lookups under way, as module and name. Imports can refer to each other in a loop, as
    /// `use anyhow::anyhow` does to itself, so a lookup that is under way is not started again.
    in_progress: Vec<(Segments, String)>,
}

impl Resolver<'_> {
    /// Resolves `path` as written in the module `scope`. A path into another crate has no target.
    /// A path can have several, since a type, a function and a macro may share a name.
    ///
    /// `may_be_module` is false for an inline path, whose last segment never names a module.
    fn resolve(&mut self, scope: &[String], path: &[String], may_be_module: bool) -> Vec<Target> {
        let Some((first, rest)) = path.split_first() else {
            return vec![Target { module: scope.to_vec(), is_module: true }];
        };
        let steps = match first.as_str() {
            "crate" => return self.resolve(&scope[..1], rest, may_be_module),
            "self" => return self.resolve(scope, rest, may_be_module),
            "super" if scope.len() > 1 => {
                return self.resolve(&scope[..scope.len() - 1], rest, may_be_module);
            }
            name => self.look_up(scope, name, may_be_module || !rest.is_empty()),
        };
        let mut targets = Vec::new();
        for step in steps {
            // Once a path leaves the user's ancestors, its edge is known.
            if step.is_module && self.user.starts_with(&step.module) {
                targets.extend(self.resolve(&step.module, rest, may_be_module));
            } else {
                targets.push(Target { is_module: step.is_module && rest.is_empty(), ..step });
            }
        }
        targets
    }

    /// Finds what `name` means in the module `scope`.
    fn look_up(&mut self, scope: &[String], name: &str, may_be_module: bool) -> Vec<Target> {
        let lookup = (scope.to_vec(), name.to_owned());
        if self.in_progress.contains(&lookup) {
            return Vec::new();
        }
        let child = [scope, &[name.to_owned()]].concat();
        if may_be_module && self.tree.contains_key(&child) {
            return vec![Target { module: child, is_module: true }];
        }
        let module = &self.tree[scope];
        if module.defined.contains(name) {
            return vec![Target { module: scope.to_vec(), is_module: false }];
        }

        self.in_progress.push(lookup);
        let mut targets = Vec::new();
        let imports: Vec<_> = module.imports.iter().filter(|(bound, _)| bound == name).collect();
        for (_, path) in &imports {
            targets.extend(self.resolve(scope, path, may_be_module));
        }
        // An explicit import hides a name that a glob would bring in.
        for glob in module.globs.iter().filter(|_| imports.is_empty()) {
            for source in self.resolve(scope, glob, true).iter().filter(|each| each.is_module) {
                targets.extend(self.look_up(&source.module, name, may_be_module));
            }
        }
        self.in_progress.pop();
        targets
    }
}
