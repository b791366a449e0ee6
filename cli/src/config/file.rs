//! Parses the configuration file. Every key's name is checked, even in other commands' tables.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use swapmeet_protocol::Name;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// The keys that are allowed in any table, and at the top of the file. At the top, a key applies to
/// every command that has the flag.
pub(super) const COMMON: &[&str] = &[
    "io-timeout",
    "join",
    "key-file",
    "metrics",
    "network",
    "queues",
    "run-dir",
    "scrub-period",
    "slab-size",
    "traffic-class",
    "transport",
    "zone",
];
/// Each table, with the keys that it allows besides [`COMMON`].
const TABLES: [(&str, &[&str]); 6] = [
    ("memserver", &["keep-free", "lend", "listen", "name", "per-host"]),
    ("swap", &["compress", "copies", "layout", "lease", "max", "name", "priority", "size"]),
    ("scratch", &["compress", "copies", "layout", "lease", "max", "nbd", "size"]),
    ("volume", &["copies", "nbd", "size"]),
    ("cache", &["max", "miss-cost", "nbd", "origin", "read-only"]),
    ("offload", &["cgroups", "stall"]),
];
/// The keys whose flags take no value. They are `true` or `false` in the file.
pub(super) const SWITCHES: [&str; 1] = ["read-only"];
/// The tables that hold one sub-table for each volume name, as in `[volume.db]`.
const BY_NAME: [&str; 3] = ["scratch", "volume", "cache"];

/// Why the configuration file cannot be used.
#[derive(Debug, thiserror::Error)]
pub(super) enum ConfigError {
    #[error("cannot read the configuration {0:?}: {1}. Check --config")]
    Read(PathBuf, io::Error),
    #[error("{0:?}, line {1}: {2}")]
    Line(PathBuf, usize, String),
}

pub(super) struct File {
    path: PathBuf,
    text: String,
    /// The settings by their table's heading, such as `volume.db`. The top of the file is `""`.
    settings: BTreeMap<String, Vec<Setting>>,
}

/// One `key = value` line, with the value as it would be typed after the flag.
pub(super) struct Setting {
    pub(super) key: String,
    pub(super) value: String,
    pub(super) line: usize,
    /// True if the line is at the top of the file, and so is meant for every command.
    pub(super) is_shared: bool,
}

impl File {
    pub(super) fn read(path: &Path) -> Result<Self, ConfigError> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .and_then(|bytes| match bytes as u64 {
                ..=MAX_FILE_BYTES => Ok(()),
                _ => Err(io::Error::other("it is larger than 1 MiB")),
            })
            .map_err(|error| ConfigError::Read(path.into(), error))?;
        // `decode` switches to UTF-16 if the file starts with that byte-order mark.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let mut file =
            Self { path: path.into(), text: text.to_string(), settings: BTreeMap::new() };
        let top = DeTable::parse(&text).map_err(|error| {
            let advice = "Write each setting once, as in size = \"4G\", with its quotes";
            let line = file.line_at(error.span().map_or(0, |span| span.start));
            file.error(line, format!("{}. {advice}", error.message()))
        })?;
        file.add_table("", top.get_ref())?;
        Ok(file)
    }

    /// The settings of `table`, plus the top-level settings that it does not override. `name`
    /// selects the sub-table of a table that has one for each volume.
    pub(super) fn settings(
        &self,
        table: &str,
        name: Option<&str>,
    ) -> impl Iterator<Item = &Setting> {
        let name = name.filter(|_| BY_NAME.contains(&table));
        let heading = name.map_or(table.to_owned(), |name| format!("{table}.{name}"));
        let both = ["", &heading].map(|heading| self.settings.get(heading)).into_iter();
        BTreeMap::from_iter(both.flatten().flatten().map(|it| (&it.key, it))).into_values()
    }

    pub(super) fn error(&self, line: usize, problem: String) -> ConfigError {
        ConfigError::Line(self.path.clone(), line, problem)
    }

    /// Checks the keys of the table under `heading`, and stores its settings and its sub-tables'.
    fn add_table(&mut self, heading: &str, table: &DeTable<'_>) -> Result<(), ConfigError> {
        let kind = heading.split('.').next().unwrap_or_default();
        let tables = TABLES.iter().map(|it| &it.0).filter(|_| heading.is_empty());
        let known = Vec::from_iter(COMMON.iter().chain(keys_of(kind)).chain(tables).copied());
        for (key, value) in table {
            let (line, key) = (self.line_at(key.span().start), &**key.get_ref());
            let is_table = heading.is_empty() && !keys_of(key).is_empty();
            let problem = match (value.get_ref().as_table(), text_of(key, value)) {
                (Some(table), _) if BY_NAME.contains(&heading) => match key.parse::<Name>() {
                    Ok(name) => {
                        self.add_table(&format!("{heading}.{name}"), table).map(|()| None)?
                    }
                    Err(error) => Some(format!("{key:?} is no name: {error}")),
                },
                _ if BY_NAME.contains(&heading) => {
                    Some(format!("write [{heading}.NAME] above {key:?}"))
                }
                (Some(_), _) if BY_NAME.contains(&kind) && !known.contains(&key) => {
                    let name = &heading[kind.len() + 1..];
                    Some(format!(
                        "put a name with a dot in quotes: [{kind}.{:?}]",
                        format!("{name}.{key}")
                    ))
                }
                _ if !known.contains(&key) => Some(unknown_key_message(key, &known)),
                (Some(table), _) if is_table => self.add_table(key, table).map(|()| None)?,
                _ if is_table => Some(format!("write [{key}] on a line of its own")),
                (_, value)
                    if SWITCHES.contains(&key)
                        && !matches!(value.as_deref(), Some("true" | "false" | "")) =>
                {
                    Some(format!("write {key} = true, or false"))
                }
                (_, None) => Some(format!("write the value of {key} in quotes")),
                (_, Some(value)) => {
                    let setting =
                        Setting { key: key.to_owned(), value, line, is_shared: heading.is_empty() };
                    self.settings.entry(heading.to_owned()).or_default().push(setting);
                    None
                }
            };
            problem.map_or(Ok(()), |problem| Err(self.error(line, problem)))?;
        }
        Ok(())
    }

    fn line_at(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }
}

pub(super) fn keys_of(table: &str) -> &'static [&'static str] {
    TABLES.iter().find(|it| it.0 == table).map_or(&[], |it| it.1)
}

fn unknown_key_message(key: &str, known: &[&str]) -> String {
    let nearest =
        known.iter().min_by_key(|it| strsim::damerau_levenshtein(&key.to_lowercase(), it));
    let home = TABLES.iter().find(|it| it.1.contains(&key));
    let home = home.map(|it| format!(". Or move it to a table that has it, such as [{}]", it.0));
    let (nearest, home) = (nearest.unwrap_or(&""), home.unwrap_or_default());
    format!("{key:?} is unknown here. The nearest key is \"{nearest}\"{home}")
}

/// Formats the value of `key` as it would be typed after its flag. Returns `None` for a type that
/// the flag does not take.
fn text_of(key: &str, value: &Spanned<DeValue<'_>>) -> Option<String> {
    match value.get_ref() {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(it) => {
            Some(i128::from_str_radix(it.as_str(), it.radix()).ok()?.to_string())
        }
        // Any other key would read a fraction as a number of bytes or of seconds.
        DeValue::Float(it) if key == "stall" => Some(it.as_str().to_owned()),
        DeValue::Boolean(it) if SWITCHES.contains(&key) => Some(it.to_string()),
        DeValue::Array(all) => {
            Some(all.iter().map(|it| text_of(key, it)).collect::<Option<Vec<_>>>()?.join(","))
        }
        _ => None,
    }
}
