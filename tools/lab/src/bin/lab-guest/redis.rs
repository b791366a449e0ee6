//! A client that fills Redis with values cut from a file, and then reads them with skewed keys.

use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};
use swapmeet_lab::{MIB, PAGE};

/// What Redis adds to a value. Each value is this much short of whole pages.
const HEADER_BYTES: usize = 96;
const BATCH_KEYS: u64 = 64;
const PAUSE_BETWEEN_GETS: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(crate) struct Options {
    socket: PathBuf,
    /// The file that the values are cut from
    pages: PathBuf,
    /// How much to store
    mib: u64,
    /// How many pages each value takes
    #[arg(long, default_value_t = 1)]
    value_pages: usize,
    /// End after so many reads
    #[arg(long, default_value_t = u64::MAX)]
    gets: u64,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let (pages, value_bytes) = (fs::read(&options.pages)?, options.value_pages * PAGE);
    let values = Vec::from_iter(pages.chunks_exact(value_bytes).map(|it| &it[HEADER_BYTES..]));
    ensure!(!values.is_empty(), "the file is smaller than a value");
    let value = |key: u64| values[usize::try_from(key).unwrap_or_default() % values.len()];
    let stream = UnixStream::connect(&options.socket)?;
    let (mut reader, mut writer) = (BufReader::new(&stream), BufWriter::new(&stream));

    let batches = options.mib * MIB / value_bytes as u64 / BATCH_KEYS;
    for batch in 0..batches {
        for key in batch * BATCH_KEYS..(batch + 1) * BATCH_KEYS {
            send(&mut writer, &[b"set", key.to_string().as_bytes(), value(key)])?;
        }
        writer.flush()?;
        (0..BATCH_KEYS).try_for_each(|_| expect_line(&mut reader, "+OK"))?;
        if batch % 16 == 0 {
            println!("stored {} MiB", (batch + 1) * BATCH_KEYS * value_bytes as u64 / MIB);
        }
    }
    println!("all is stored");

    let (keys, mut rng) = (batches * BATCH_KEYS, fastrand::Rng::with_seed(1));
    for _ in 0..options.gets {
        let key = skewed_key(keys, &mut rng);
        send(&mut writer, &[b"get", key.to_string().as_bytes()])?;
        writer.flush()?;
        expect_line(&mut reader, &format!("${}", value(key).len()))?;
        let mut found = vec![0; value(key).len()];
        reader.read_exact(&mut found)?;
        expect_line(&mut reader, "")?;
        ensure!(found == value(key), "key {key} has a wrong value");
        thread::sleep(PAUSE_BETWEEN_GETS);
    }
    Ok(())
}

/// Picks one of `keys` by Zipf's law with the exponent 1. The popular keys are scattered.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is at most `keys`")]
fn skewed_key(keys: u64, rng: &mut fastrand::Rng) -> u64 {
    const PRIME: u64 = 1_000_003;
    (keys as f64).powf(rng.f64()) as u64 * PRIME % keys
}

fn send(writer: &mut impl Write, words: &[&[u8]]) -> Result<()> {
    write!(writer, "*{}\r\n", words.len())?;
    for word in words {
        write!(writer, "${}\r\n", word.len())?;
        writer.write_all(word)?;
        writer.write_all(b"\r\n")?;
    }
    Ok(())
}

fn expect_line(reader: &mut impl BufRead, expected: &str) -> Result<()> {
    let mut line = String::new();
    ensure!(reader.read_line(&mut line)? > 0, "Redis has gone");
    ensure!(line.trim_end() == expected, "Redis has answered {line:?}");
    Ok(())
}
