//! Tests of how the configuration file is merged into a command line.

use super::*;
use crate::pool_flags::PoolFlags;
use crate::size::parse_size;
use crate::transport_flag::TransportFlag;

#[derive(Parser)]
enum Cli {
    Attach {
        name: String,
        #[arg(long, value_parser = parse_size)]
        size: u64,
        #[arg(long, default_value_t = 2)]
        copies: u8,
        #[arg(long, value_enum, default_value_t)]
        transport: TransportFlag,
        #[command(flatten)]
        pool: PoolFlags,
    },
    Cache {
        name: String,
        #[arg(long)]
        read_only: bool,
        #[command(flatten)]
        pool: PoolFlags,
    },
    Keygen,
}

const FILE: &str = r#"# Café
join = ["node1", "node2"]
transport = "rdma"

[memserver]
lend = "25%"

[volume.db]
size = "8 GiB"
copies = 3
transport = "tcp"

[volume."a.b"]
size = 1_048_576
"#;

/// The flags that a configuration `file` adds to the command line `swapmeet WORDS`, sorted.
fn added(file: impl AsRef<[u8]>, words: &str) -> Result<String, String> {
    let path = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&path, file).unwrap();
    let words = ["swapmeet"].into_iter().chain(words.split(' ')).chain(["--config"]);
    let given = Vec::from_iter(words.map(OsString::from).chain([path.path().into()]));
    let all = complete(command::<Cli>(), given.clone()).map_err(|error| error.to_string())?;
    let mut added = Vec::from_iter(all[given.len()..].iter().map(|it| it.to_str().unwrap()));
    added.sort();
    Ok(added.join(" "))
}

#[test]
fn a_flag_beats_its_table_which_beats_the_top_of_the_file() {
    for (words, expected) in [
        ("attach db", "--copies=3 --join=node1,node2 --size=8 GiB --transport=tcp"),
        ("attach db --copies 2 --join x --size 1G", "--transport=tcp"),
        ("attach a.b", "--join=node1,node2 --size=1048576 --transport=rdma"),
        ("attach other", "--join=node1,node2 --transport=rdma"),
    ] {
        assert_eq!(added(FILE, words).unwrap(), expected);
    }
    assert_eq!(added("nonsense", "keygen").unwrap(), "");
    assert_eq!(added("join = []\ntransport = ''", "attach db").unwrap(), "");
}

#[test]
fn the_file_reads_the_same_in_any_encoding() {
    let marked = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes));
    let latin1 = Vec::from_iter(FILE.chars().map(|it| u8::try_from(it).unwrap()));
    for bytes in [marked.into_bytes(), utf16, latin1] {
        assert_eq!(added(bytes, "attach db"), added(FILE, "attach db"));
    }
}

#[test]
fn a_mistake_anywhere_is_given_its_line_and_its_remedy() {
    for (right, wrong, expected) in [
        ("lend", "lned", r#"line 6: "lned" is unknown here. The nearest key is "lend""#),
        (
            "[memserver]",
            "[MemServer]",
            r#"line 5: "MemServer" is unknown here. The nearest key is "memserver""#,
        ),
        ("join =", "key_file =", r#"The nearest key is "key-file""#),
        ("[memserver]", "", "such as [memserver]"),
        ("\"8 GiB\"", "8G", "line 9: "),
        ("\"8 GiB\"", "\"8 Gbit\"", r#"line 9: size cannot be "8 Gbit": write a size as in"#),
        ("\"tcp\"", "\"udp\"", "line 11: transport cannot be \"udp\": choose from auto, rdma, tcp"),
        ("= 3", "= true", "line 10: write the value of copies in quotes"),
        ("volume.db", "volume.my.db", r#"in quotes: [volume."my.db"]"#),
        ("[volume.db]", "[volume]", "write [volume.NAME] above"),
        ("volume.db", "volume.'a b'", "line 8: \"a b\" is no name"),
    ] {
        let error = added(FILE.replace(right, wrong), "attach db").unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_flag_without_a_value_is_true_or_false_with_or_without_quotes() {
    let added = |value| added(format!("[cache.slow]\nread-only = {value}"), "cache slow");
    for (value, expected) in
        [("true", "--read-only"), ("'true'", "--read-only"), ("false", ""), ("''", "")]
    {
        assert_eq!(added(value).unwrap(), expected);
    }
    for wrong in ["1", "'yes'", "0.5"] {
        assert!(added(wrong).unwrap_err().ends_with("line 2: write read-only = true, or false"));
    }
}
