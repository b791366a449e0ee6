//! Formats sizes for people to read.

use std::fmt;

/// Displays a number of bytes in binary units, rounded down so that free room is never overstated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let step = self.0.checked_ilog(1024).unwrap_or(0);
        let unit = UNITS[step as usize];
        let tenths = (u128::from(self.0) * 10) >> (10 * step);
        match (tenths / 10, tenths % 10) {
            (whole, 0) => write!(f, "{whole} {unit}"),
            (whole, tenth) => write!(f, "{whole}.{tenth} {unit}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_round_down_to_a_tenth() {
        let shown = [0, 1023, 1024, 3 << 29, (1 << 30) - 1, u64::MAX].map(|n| Bytes(n).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "1 KiB", "1.5 GiB", "1023.9 MiB", "15.9 EiB"]);
    }
}
