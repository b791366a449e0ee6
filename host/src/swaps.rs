//! Reads the kernel's list of the swap areas that are on.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::{fs, io};

/// One line of `/proc/swaps`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SwapArea {
    /// The device or file. A device that was turned on in another mount namespace is listed without
    /// its `/dev` prefix.
    pub path: PathBuf,
    /// The size of all its slots.
    pub bytes: u64,
    /// The size of the slots that are in use.
    pub used_bytes: u64,
    /// The kernel fills the areas with the highest priority first.
    pub priority: i32,
}

impl SwapArea {
    /// All the areas that are on, or are being turned off.
    pub fn list() -> io::Result<Vec<Self>> {
        let error = |cause| io::Error::other(format!("cannot read /proc/swaps: {cause}"));
        let text = fs::read("/proc/swaps").map_err(|it| error(it.to_string()))?;
        Self::parse_all(&text).ok_or_else(|| error("its format is unknown".to_owned()))
    }

    fn parse_all(text: &[u8]) -> Option<Vec<Self>> {
        let lines = text.split(|&it| it == b'\n').skip(1).filter(|it| !it.is_empty());
        lines.map(Self::parse).collect()
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let (path, rest) = line.split_at(line.iter().position(|&it| it == b' ')?);
        let [_, kib, used_kib, priority] =
            Vec::from_iter(str::from_utf8(rest).ok()?.split_whitespace())[..]
        else {
            return None;
        };
        let bytes = |kib: &str| Some(kib.parse::<u64>().ok()? << 10);
        Some(Self {
            path: unescape(path),
            bytes: bytes(kib)?,
            used_bytes: bytes(used_kib)?,
            priority: priority.parse().ok()?,
        })
    }
}

/// Restores a path in which the kernel has written blanks and backslashes as in `\040`.
fn unescape(mut text: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let [first, rest @ ..] = text {
        let octal = |digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok();
        let escaped = rest.get(..3).filter(|_| *first == b'\\').and_then(octal);
        path.push(escaped.unwrap_or(*first));
        text = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_path_is_read_as_it_is_named_and_an_unknown_format_is_refused() {
        let text = b"Filename\tType\n/my\\040\xff\\134swap   file\t\t64\t\t8\t\t-2\n";
        let path = OsString::from_vec(b"/my \xff\\swap".into()).into();
        let area = SwapArea { path, bytes: 64 << 10, used_bytes: 8 << 10, priority: -2 };
        assert_eq!(SwapArea::parse_all(text), Some(vec![area]));
        assert_eq!(SwapArea::parse_all(b"Filename\tType\n"), Some(Vec::new()));
        assert_eq!(SwapArea::parse_all(b"Filename\tType\n/swap file 64\n"), None);
    }
}
