//! Parses the sizes that users type, such as `16G` or `25%`.

use swapmeet_host::memory;
use swapmeet_protocol::Bytes;
use swapmeet_protocol::limits::SLAB_BYTES;

/// Text that is not a size.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("write a size as in 512M, 16GiB or 1.5T, or a share of this host's RAM as in 25%")]
pub struct BadSize;

/// Parses `16G`, `16 GiB`, `1.5t` or `25%` as a number of bytes. Every unit is a power of 1024, and
/// a percentage is of this host's RAM.
pub fn parse_size(text: &str) -> Result<u64, BadSize> {
    parse_with(text, || memory::total_bytes().ok())
}

/// Warns if the amount that a donor is to lend is above zero but below the smallest slab, which
/// suggests that the user left out the unit. `what` names the flag or the argument.
pub fn warn_of_a_tiny_limit(what: &str, bytes: u64) {
    if (1..*SLAB_BYTES.start()).contains(&bytes) {
        log::warn!(
            "{what} was read as {}, which is less than a slab, so nothing can be lent. A number \
             without a unit is bytes: write 512M or 16G",
            Bytes(bytes)
        );
    }
}

fn parse_with(text: &str, ram_bytes: impl FnOnce() -> Option<u64>) -> Result<u64, BadSize> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (unit_bytes, per) = match unit.trim_start() {
        "%" => (ram_bytes().ok_or(BadSize)?, 100),
        unit => (unit_bytes(unit).ok_or(BadSize)?, 1),
    };
    scale(number, unit_bytes, per).ok_or(BadSize)
}

fn unit_bytes(unit: &str) -> Option<u64> {
    if matches!(unit, "" | "b") {
        return Some(1);
    }
    let (prefix, rest) = unit.split_at_checked(1)?;
    let step = "kmgtp".find(prefix)? + 1;
    matches!(rest, "" | "b" | "i" | "ib").then_some(1 << (10 * step))
}

/// Computes `decimal × unit_bytes ÷ per` without floating point, rounded down. Returns `None` on
/// overflow, or if `decimal` is not a number.
fn scale(decimal: &str, unit_bytes: u64, per: u128) -> Option<u64> {
    let (whole, fraction) = decimal.split_once('.').unwrap_or((decimal, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?.checked_mul(per)?;
    (digits.checked_mul(unit_bytes.into())? / divisor).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<u64, BadSize> {
        parse_with(text, || Some(64 << 30))
    }

    #[test]
    fn every_spelling_is_binary() {
        for text in ["16G", "16g", "16GB", "16GiB", " 16 GiB ", "16Gi", "16384M", "25%", "25 %"] {
            assert_eq!(parse(text), Ok(16 << 30), "{text:?}");
        }
        assert_eq!(parse("1.5T"), Ok(3 << 39));
        assert_eq!(parse(".5k"), Ok(512));
        assert_eq!(parse("4096"), Ok(4096));
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "G", ".", "-1G", "1.2.3G", "1,5G", "1X", "1GG", "1é", "1e9", "99999999P"]
        {
            assert_eq!(parse(text), Err(BadSize), "{text:?}");
        }
    }
}
