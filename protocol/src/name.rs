//! Names of volumes, donors and zones, checked once so that they are safe in paths and logs.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::limits::MAX_NAME_CHARS;

/// The name of a volume, donor or zone: 1 to 63 of `A-Z a-z 0-9 . _ -`, starting with a letter or
/// digit.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

/// Text that is not a [`Name`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a name is 1 to {MAX_NAME_CHARS} of A-Z a-z 0-9 . _ -, and starts with a letter or digit")]
pub struct BadName;

impl Name {
    /// Makes a valid name from any `text`, by dropping or replacing characters. Use it for text
    /// that the user did not choose, such as the host's name.
    pub fn lossy(text: &str) -> Self {
        let chars = text.chars().skip_while(|c| !c.is_ascii_alphanumeric());
        let name: String =
            chars.map(|c| if is_allowed(c) { c } else { '-' }).take(MAX_NAME_CHARS).collect();
        Self(if name.is_empty() { "unnamed".to_owned() } else { name })
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

fn is_allowed(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-')
}

impl TryFrom<String> for Name {
    type Error = BadName;

    fn try_from(text: String) -> Result<Self, BadName> {
        let is_name = text.len() <= MAX_NAME_CHARS
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(is_allowed);
        if is_name { Ok(Self(text)) } else { Err(BadName) }
    }
}

impl FromStr for Name {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_escape_a_path_a_log_line_or_a_command() {
        for text in ["", "..", "-rf", "a/b", "a b", "a\n", "é", &"a".repeat(64)] {
            assert_eq!(text.parse::<Name>(), Err(BadName), "{text:?}");
            assert!(Name::lossy(text).as_str().parse::<Name>().is_ok(), "{text:?}");
        }
        for text in ["a", "7", "node-1.swap_2", &"a".repeat(63)] {
            assert_eq!(text.parse(), Ok(Name::lossy(text)));
        }
    }
}
