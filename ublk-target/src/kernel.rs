//! Recognises the kernel releases that crash when a ublk device is added.
//!
//! The affected kernels have Linux's commit 529d4d632788, which reads the device's map of CPUs to
//! queues, without 011af85ccd87, which creates that map first. So every `ADD_DEV` dereferences a
//! null pointer, whatever its arguments. No probe is safe, so the check goes by the release string.

use std::ops::RangeInclusive;

/// The environment variable that a user sets to 1 if a kernel release that is known to crash has
/// been patched.
pub(crate) const KERNEL_IS_PATCHED: &str = "SWAPMEET_KERNEL_IS_PATCHED";

/// Ubuntu's builds of 6.17.0 that are reported to crash, by flavour.
const UBUNTU_BUILDS: [(&str, RangeInclusive<u32>); 3] =
    [("generic", 35..=40), ("aws", 1019..=1019), ("azure", 1015..=1020)];

/// If adding a device crashes the kernel `release`, the first release after it that has the fix.
pub fn first_fixed_kernel(release: &str) -> Option<String> {
    let end = release.find(|it: char| !it.is_ascii_digit() && it != '.').unwrap_or(release.len());
    match release.split_at(end) {
        ("6.18.4" | "6.18.5", _) => Some("6.18.6".to_owned()),
        ("6.17.0", rest) => {
            let (build, flavour) = rest.strip_prefix('-')?.split_once('-')?;
            let flavour = flavour.split('-').next()?;
            let (_, builds) = UBUNTU_BUILDS.iter().find(|(name, _)| *name == flavour)?;
            let is_listed = builds.contains(&build.parse().ok()?);
            is_listed.then(|| format!("6.17.0-{}-{flavour}", builds.end() + 1))
        }
        _ => None,
    }
}

/// True if this kernel is known to have the fix, whatever its release: either the user has set
/// `SWAPMEET_KERNEL_IS_PATCHED=1`, or a ublk device already exists.
pub fn is_kernel_patched() -> bool {
    std::env::var_os(KERNEL_IS_PATCHED).is_some_and(|value| value == "1")
        || std::fs::read_dir("/sys/class/ublk-char").is_ok_and(|mut it| it.next().is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kernels_that_crash_are_listed() {
        for (release, fixed) in [
            ("6.18.4", "6.18.6"),
            ("6.18.4-arch1-1", "6.18.6"),
            ("6.18.5+deb13-amd64", "6.18.6"),
            ("6.17.0-35-generic", "6.17.0-41-generic"),
            ("6.17.0-1019-aws", "6.17.0-1020-aws"),
            ("6.17.0-1018-azure-fde", "6.17.0-1021-azure"),
        ] {
            assert_eq!(first_fixed_kernel(release).as_deref(), Some(fixed));
        }
        for release in ["6.18.3", "6.18.6", "6.18.45-1", "6.17.0", "6.17.0-41-generic", "7.3.8", ""]
        {
            assert_eq!(first_fixed_kernel(release), None, "{release}");
        }
    }
}
