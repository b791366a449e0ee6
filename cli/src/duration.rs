//! Parses the durations that users type, such as `30s`.

use std::time::Duration;

/// The longest duration accepted: beyond any real wait, yet safe to add to an `Instant`.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// Text that is not a duration.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("write a duration as in 500ms, 30s, 10min or 2h")]
pub struct BadDuration;

/// Parses a duration such as `30s` or `1h 30min`. A bare number is seconds, and `never` is `None`.
pub fn parse_duration(text: &str) -> Result<Option<Duration>, BadDuration> {
    let duration = match text.trim() {
        "never" => return Ok(None),
        text => text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text)),
    };
    duration.ok().filter(|it| *it <= MAX_DURATION).map(Some).ok_or(BadDuration)
}

/// Parses a duration as [`parse_duration`] does, but refuses zero and `never`.
pub fn parse_nonzero_duration(text: &str) -> Result<Duration, BadDuration> {
    parse_duration(text)?.filter(|period| !period.is_zero()).ok_or(BadDuration)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_are_read_and_nonsense_is_not() {
        for text in ["90", "90s", " 1min 30s", "1.5m", "90000ms"] {
            assert_eq!(parse_duration(text), Ok(Some(Duration::from_secs(90))), "{text}");
        }
        assert_eq!(parse_duration("never"), Ok(None));
        for text in ["", "-1", "soon", "1 fortnight", "18446744073709551615"] {
            assert_eq!(parse_duration(text), Err(BadDuration), "{text}");
        }
    }
}
