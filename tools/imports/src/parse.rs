//! Reads a target's source files, and lists what each module defines, imports and mentions.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use proc_macro2::{TokenStream, TokenTree};
use syn::ext::IdentExt;
use syn::visit::{self, Visit};
use syn::{Ident, Item, ItemMod, UseTree};

/// The segments of a Rust path: `["crate", "a", "B"]` for `crate::a::B`.
pub(crate) type Segments = Vec<String>;
/// A target's modules, by their paths from `crate`. `#[cfg(test)]` modules are left out.
pub(crate) type ModuleTree = BTreeMap<Segments, Module>;

/// The names in one module, without those of its submodules. Paths are as the source spells them.
#[derive(Default)]
pub(crate) struct Module {
    /// The items that the module defines, other than submodules.
    pub(crate) defined: BTreeSet<String>,
    /// Each name that a `use` binds, and the path that it stands for.
    pub(crate) imports: Vec<(String, Segments)>,
    /// The `path` of each `use path::*`.
    pub(crate) globs: Vec<Segments>,
    /// Every path outside a `use`, including those in the arguments of macros and attributes.
    pub(crate) inline_paths: BTreeSet<Segments>,
}

/// Reads the target whose root file is `root`.
pub(crate) fn module_tree(root: &Path) -> Result<ModuleTree> {
    let mut tree = ModuleTree::new();
    let directory = root.parent().context("a target's root is not a file")?;
    add_module(&mut tree, vec!["crate".to_owned()], &read_items(root)?, directory)?;
    Ok(tree)
}

fn read_items(file: &Path) -> Result<Vec<Item>> {
    let name = file.display();
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {name}"))?;
    Ok(syn::parse_file(&text).with_context(|| format!("cannot parse {name}"))?.items)
}

/// Adds a module and its submodules, whose files are in `directory`.
fn add_module(
    tree: &mut ModuleTree,
    path: Segments,
    items: &[Item],
    directory: &Path,
) -> Result<()> {
    // Two `#[cfg]` variants of a module share one entry.
    let mut module = tree.remove(&path).unwrap_or_default();
    for item in items {
        match item {
            Item::Mod(child) if is_test_only(child) => {}
            Item::Mod(child) => {
                let name = text(&child.ident);
                let directory = directory.join(&name);
                let moved = child.attrs.iter().any(|attribute| attribute.path().is_ident("path"));
                ensure!(!moved, "cannot follow the #[path] of {}", directory.display());
                let nested = directory.join("mod.rs");
                let items = match &child.content {
                    Some((_, items)) => items,
                    None if nested.exists() => &read_items(&nested)?,
                    None => &read_items(&directory.with_extension("rs"))?,
                };
                add_module(tree, [&path[..], &[name]].concat(), items, &directory)?;
            }
            _ => {
                module.defined.extend(defined_name(item).map(text));
                module.visit_item(item);
            }
        }
    }
    tree.insert(path, module);
    Ok(())
}

fn is_test_only(module: &ItemMod) -> bool {
    let mut conditions = module.attrs.iter().filter(|attribute| attribute.path().is_ident("cfg"));
    conditions.any(|condition| condition.parse_args::<Ident>().is_ok_and(|word| word == "test"))
}

fn defined_name(item: &Item) -> Option<&Ident> {
    match item {
        Item::Const(item) => Some(&item.ident),
        Item::Enum(item) => Some(&item.ident),
        Item::Fn(item) => Some(&item.sig.ident),
        Item::Static(item) => Some(&item.ident),
        Item::Struct(item) => Some(&item.ident),
        Item::Trait(item) => Some(&item.ident),
        Item::Type(item) => Some(&item.ident),
        Item::Union(item) => Some(&item.ident),
        _ => None,
    }
}

fn text(ident: &Ident) -> String {
    ident.unraw().to_string()
}

impl Module {
    /// Records each leaf of a `use`. `path` holds the segments that lead to `tree`.
    fn add_use(&mut self, mut path: Segments, tree: &UseTree) {
        let (leaf, rename) = match tree {
            UseTree::Path(step) => {
                path.push(text(&step.ident));
                return self.add_use(path, &step.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(path.clone(), tree));
            }
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(text(&leaf.rename))),
        };
        if leaf != "self" {
            path.push(text(leaf));
        }
        let name = rename.or_else(|| path.last().cloned());
        self.imports.extend(name.map(|name| (name, path)));
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if item.leading_colon.is_none() {
            self.add_use(Segments::new(), &item.tree);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.inline_paths.insert(path.segments.iter().map(|each| text(&each.ident)).collect());
        }
        visit::visit_path(self, path);
    }

    /// Finds paths in the arguments of a macro or attribute, which `syn` leaves unparsed. Every
    /// run of identifiers that `::` joins counts as a path.
    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        let mut paths: Vec<Segments> = Vec::new();
        let mut colons = 0;
        for token in tokens.clone() {
            match (&token, paths.last_mut()) {
                (TokenTree::Ident(ident), Some(path)) if colons == 2 => path.push(text(ident)),
                (TokenTree::Ident(ident), _) => paths.push(vec![text(ident)]),
                (TokenTree::Group(group), _) => self.visit_token_stream(&group.stream()),
                _ => {}
            }
            let is_colon = matches!(&token, TokenTree::Punct(punct) if punct.as_char() == ':');
            colons = if is_colon { colons + 1 } else { 0 };
        }
        self.inline_paths.extend(paths);
    }
}
