//! The RPM and the Debian package install the same files.

use std::process::Command;

use anyhow::Result;
use swapmeet_lab::text_of;

/// `rpm` needs root for `--root`, so the script runs in a user namespace of its own.
const COMPARE: &str = r#"
    rpm --install --root "$PWD/rpm" --dbpath /database "$1"
    rpm --verify --root "$PWD/rpm" --dbpath /database swapmeet
    rm -r rpm/database
    dpkg-deb --extract "$0" deb
    list() { (cd "$1" && find . -mindepth 1 -printf '%p %y %m\n' | sort); }
    diff <(list deb) <(list rpm) >&2
    diff --recursive deb rpm >&2
    rpm/usr/bin/memserver --version
    ls rpm/usr/lib/systemd/system
"#;

#[test]
fn the_rpm_installs_into_an_empty_root_with_the_files_of_the_debian_package() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let (deb, rpm) = swapmeet_tests::packages()?;
    let mut shell = Command::new("unshare");
    shell
        .args(["--map-root-user", "bash", "-ec", COMPARE])
        .args([deb, rpm])
        .current_dir(&directory);
    let listing = text_of(&mut shell)?;
    assert!(
        listing.starts_with("memserver ") && listing.matches(".service").count() == 6,
        "{listing}"
    );
    Ok(())
}
