//! Runs the whole check on tiny workspaces in temporary directories.

use std::fs;

use anyhow::Result;

const CRATES: [&str; 5] = ["base", "layouts/one", "layouts/two", "nbd-target", "ublk-target"];

/// Checks a workspace of empty `crates`, after appending each text in `additions` to its file.
/// Returns the first line of each violation.
fn check(crates: &[&str], additions: &[(&str, &str)]) -> Result<Vec<String>> {
    let root = tempfile::tempdir()?;
    let append = |file: &str, text: &str| {
        let path = root.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, fs::read_to_string(&path).unwrap_or_default() + text + "\n").unwrap();
    };
    append("Cargo.toml", &format!("[workspace]\nresolver = '3'\nmembers = {crates:?}"));
    for directory in crates {
        let name = directory.rsplit('/').next().unwrap();
        let manifest = format!("[package]\nname = '{name}'\nedition = '2024'");
        append(&format!("{directory}/Cargo.toml"), &manifest);
        append(&format!("{directory}/src/lib.rs"), "");
    }
    additions.iter().for_each(|(file, text)| append(file, text));
    let violations = crate::check(root.path())?;
    Ok(violations.iter().map(|text| text.lines().next().unwrap().to_owned()).collect())
}

fn check_library(source: &str) -> Vec<String> {
    check(&CRATES, &[("base/src/lib.rs", source)]).unwrap()
}

#[test]
fn a_clean_workspace_passes() {
    let additions = [
        ("layouts/one/Cargo.toml", "[dependencies]\nbase.path = '../../base'"),
        ("nbd-target/Cargo.toml", "[dependencies]\nbase.path = '../base'"),
        ("base/src/lib.rs", "mod a; mod b; pub use a::A; struct Root;"),
        ("base/src/a.rs", "use crate::b::B; pub struct A;"),
        ("base/src/b.rs", "use crate::Root; pub struct B;"),
    ];
    assert_eq!(check(&CRATES, &additions).unwrap(), [""; 0]);
}

#[test]
fn a_crate_cycle_through_a_dev_dependency_fails() {
    let additions = [
        ("nbd-target/Cargo.toml", "[dependencies]\nbase.path = '../base'"),
        ("base/Cargo.toml", "[dev-dependencies]\nnbd-target.path = '../nbd-target'"),
    ];
    assert_eq!(check(&CRATES, &additions).unwrap(), ["crate cycle: base -> nbd-target -> base"]);
}

#[test]
fn a_layout_or_front_end_that_depends_on_a_layout_fails() {
    let additions = [
        ("base/Cargo.toml", "[dependencies]\nx = { package = 'two', path = '../layouts/two' }"),
        ("layouts/one/Cargo.toml", "[dependencies]\nbase.path = '../../base'"),
        ("nbd-target/Cargo.toml", "[dependencies]\nbase.path = '../base'"),
        ("ublk-target/Cargo.toml", "[dependencies]\ntwo.path = '../layouts/two'"),
    ];
    let expected = [
        "a layout depends on a layout: one -> base -> two",
        "a front end depends on a layout: nbd-target -> base -> two",
        "a front end depends on a layout: ublk-target -> two",
    ];
    assert_eq!(check(&CRATES, &additions).unwrap(), expected);
}

#[test]
fn a_workspace_without_its_layouts_or_a_front_end_fails() {
    let expected =
        ["found no crate to check under layouts/", "found no crate to check under ublk-target/"];
    assert_eq!(check(&["nbd-target"], &[]).unwrap(), expected);
}

#[test]
fn every_way_to_name_a_sibling_is_an_edge() {
    for (root, b) in [
        ("", "use crate::a::A;"),
        ("", "use super::{a::{self as other}};"),
        ("", "use crate::a::*;"),
        ("", "fn f() { use crate::a::A; }"),
        ("", "fn f(_: Vec<self::super::a::A>) {}"),
        ("", "fn f() { assert!(g(Pair { x: crate::a::A })); }"),
        ("", "macro_rules! m { () => { $crate::a::A } }"),
        ("", "#[arg(default = crate::a::A)] struct S;"),
        ("", "mod inner { use super::super::a::A; }"),
        ("", "use crate as root; fn f(_: root::a::A) {}"),
        ("pub use a::A;", "use crate::A;"),
        ("use self::a::A as Renamed;", "fn f() { super::Renamed::new(); }"),
        ("pub use a::*;", "use crate::A;"),
        ("use a::A;", "use super::*; fn f(_: A) {}"),
    ] {
        let source = format!("{root} mod a {{ use crate::b; pub struct A; }} mod b {{ {b} }}");
        let expected = "module cycle in base/src/lib.rs: crate::a -> crate::b -> crate::a";
        assert_eq!(check_library(&source), [expected], "{source}");
    }
}

#[test]
fn parents_items_other_crates_and_test_modules_are_no_edges() {
    for (root, b) in [
        ("struct Root(a::A);", "use crate::Root;"),
        ("fn a() {}", "fn f() { crate::a(); }"),
        ("pub use a::*; struct A;", "use crate::A;"),
        ("use a::A;", "use super::*; fn f(a: u8) -> u8 { a }"),
        ("use anyhow::anyhow;", "use crate::anyhow; use other::a::A;"),
        ("", "#[cfg(test)] mod tests { use crate::a::A; }"),
        ("", "#[cfg(test)] mod file_that_is_never_read;"),
    ] {
        let source = format!("{root} mod a {{ use crate::b; pub struct A; }} mod b {{ {b} }}");
        assert_eq!(check_library(&source), [""; 0], "{source}");
    }
}

#[test]
fn a_nested_cycle_fails_in_every_kind_of_target() {
    for (directory, root) in [("src", "lib.rs"), ("src", "main.rs"), ("tests/suite", "main.rs")] {
        let file = |name| format!("base/{directory}/{name}");
        let additions = [
            (&*file(root), "mod m;"),
            (&*file("m/mod.rs"), "mod a; mod b; mod c; use c::C;"),
            (&*file("m/a.rs"), "mod deep;"),
            (&*file("m/a/deep.rs"), "use crate::m::b;"),
            (&*file("m/b.rs"), "use super::C;"),
            (&*file("m/c.rs"), "use super::a; pub struct C;"),
        ];
        let cycle = "crate::m::a -> crate::m::b -> crate::m::c -> crate::m::a";
        let expected = format!("module cycle in {}: {cycle}", file(root));
        assert_eq!(check(&CRATES, &additions).unwrap(), [expected]);
    }
}

#[test]
fn a_file_that_cannot_be_found_or_parsed_is_an_error() {
    for (source, expected) in [
        ("mod missing;", "cannot read"),
        ("fn broken(", "cannot parse"),
        ("#[path = 'x'] mod moved;", "cannot follow"),
    ] {
        let error = check(&CRATES, &[("base/src/lib.rs", source)]).unwrap_err();
        assert!(error.to_string().starts_with(expected), "{error}");
    }
}
