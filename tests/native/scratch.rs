//! `swapmeet scratch` as its user sees it: flags, configuration, status, metrics and bad input.

use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use swapmeet_lab::local::{Daemon, LocalPool};
use swapmeet_lab::{MIB, Signal, State, text_of, wait_until};
use swapmeet_tests::released_programs;

use crate::operating::{EXAMPLE, scrape};
use crate::{PAGES, pool, refuses, served_volume};

const LAYOUTS: [&str; 2] = ["mirrored", "packed"];

/// Serves a new scratch volume `tmp` of 16 MiB on the socket `tmp.nbd`.
fn serve(pool: &LocalPool, options: &str) -> Result<Daemon> {
    Daemon::start(pool.swapmeet(&format!("scratch tmp --size 16M --nbd tmp.nbd {options}")))
}

fn status_json(pool: &LocalPool, name: &str) -> Result<Value> {
    Ok(serde_json::from_str(&pool.run(&format!("status {name} --json"))?)?)
}

/// Writes 4 MiB of text that compresses well to the start of `tmp`.
fn write_text(pool: &LocalPool) -> Result<()> {
    let text =
        String::from_iter((0..1 << 17).map(|line| format!("this is the line number {line:7}\n")));
    pool.connect("tmp")?.write_at(0, text.as_bytes())
}

/// Checks that `swapmeet COMMAND` is wrong usage, and that its error has all of `words`.
#[track_caller]
fn is_wrong_usage(pool: &LocalPool, command: &str, words: &[&str]) {
    let output = pool.swapmeet(command).output().expect("swapmeet starts");
    let error = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{command}: {error}");
    assert!(words.iter().all(|words| error.contains(words)), "{command}: {error}");
}

/// Checks that `tmp` has left nothing on the donors, and only its lock file on this host.
fn expect_nothing_left(pool: &LocalPool) -> Result<()> {
    wait_until("the donors hold nothing", || Ok(pool.survey()?.held_bytes() == 0))?;
    let files = fs::read_dir(pool.path("run"))?.map(|entry| Ok(entry?.file_name()));
    assert_eq!(files.collect::<Result<Vec<_>>>()?, ["tmp.lock"]);
    assert!(!pool.path("tmp.nbd").exists() && pool.survey()?.volumes.is_empty());
    Ok(())
}

#[test]
fn scratch_ends_with_its_daemon_in_either_layout() -> Result<()> {
    let pool = pool(&[64; 3])?;
    for layout in LAYOUTS {
        let mut daemon = serve(&pool, &format!("--layout {layout}"))?;
        assert!(daemon.line.starts_with("nbd+unix:///tmp?socket="), "{}", daemon.line);
        pool.connect("tmp")?.write(PAGES, 1)?;
        let status = status_json(&pool, "tmp")?;
        assert_eq!([&status["kind"], &status["layout"]], ["scratch", layout]);
        let listed = pool.survey()?.volumes.pop().context("the pool has no volume")?;
        assert_eq!(listed.name, format!("{}.tmp", swapmeet_host::name()));
        assert_eq!(listed.kind, "scratch");
        pool.run("detach tmp")?;
        assert!(daemon.wait()?.success());
        expect_nothing_left(&pool)?;

        let mut daemon = serve(&pool, &format!("--layout {layout}"))?;
        pool.connect("tmp")?.verify(PAGES, 0)?;
        daemon.signal(Signal::TERM)?;
        assert!(daemon.wait()?.success());
        expect_nothing_left(&pool)?;
    }
    Ok(())
}

#[test]
fn a_dead_daemon_is_recovered_in_its_own_layout_or_detached_by_force() -> Result<()> {
    let pool = pool(&[64; 3])?;
    for [layout, other] in [LAYOUTS, ["packed", "mirrored"]] {
        let mut daemon = serve(&pool, &format!("--layout {layout}"))?;
        pool.connect("tmp")?.write(PAGES, 1)?;
        let maps = fs::read_to_string(format!("/proc/{}/maps", daemon.pid()))?;
        assert!(maps.contains("tmp.state"), "the parent does not hold the state file");
        daemon.kill();
        refuses(&pool, "attach tmp --nbd tmp.nbd", &["swapmeet detach tmp --force"]);

        let mut daemon = serve(&pool, &format!("--layout {other}"))?;
        assert_eq!(status_json(&pool, "tmp")?["layout"], layout);
        pool.connect("tmp")?.verify(PAGES, 1)?;
        daemon.kill();
        pool.run("detach tmp --force")?;
        expect_nothing_left(&pool)?;
    }
    Ok(())
}

#[test]
fn status_top_and_the_metrics_show_what_the_pages_compress_to_and_cost() -> Result<()> {
    let pool = pool(&[64; 3])?;
    let daemon = serve(&pool, "--max 1G --metrics 127.0.0.1:0")?;
    let empty = status_json(&pool, "tmp")?;
    for (field, value) in [
        ("layout", json!("packed")),
        ("stripe", json!("2+1")),
        ("max_bytes", json!(1024 * MIB)),
        ("compressed_bytes", json!(0)),
        ("cost", Value::Null),
    ] {
        assert_eq!(empty.get(field), Some(&value), "{field}");
    }
    assert!(!scrape(&daemon)?.contains("swapmeet_cost"));

    write_text(&pool)?;
    let status = status_json(&pool, "tmp")?;
    let figure = |field: &str| status[field].as_f64().context("it is no number");
    assert_eq!(status["written_bytes"], 4 * MIB);
    assert_eq!(figure("cost")?, figure("held_bytes")? / figure("written_bytes")?);
    // Half as much again is for parity, and the stripes are nine tenths full.
    let share = figure("compressed_bytes")? / figure("written_bytes")?;
    assert!((figure("marginal_cost")? - share * 1.5 / 0.9).abs() < 1e-6, "{status}");
    let metrics = scrape(&daemon)?;
    for line in [
        "swapmeet_layout{volume=\"tmp\",layout=\"packed\"} 1",
        "swapmeet_stripe{volume=\"tmp\",stripe=\"2+1\"} 1",
        "swapmeet_refused_writes_total{volume=\"tmp\"} 0",
        &format!("swapmeet_compressed_bytes{{volume=\"tmp\"}} {}", status["compressed_bytes"]),
        "swapmeet_cleaned_bytes_total{volume=\"tmp\"} ",
        "swapmeet_cost{volume=\"tmp\"} ",
        "swapmeet_marginal_cost{volume=\"tmp\"} ",
    ] {
        assert!(metrics.lines().any(|it| it.starts_with(line)), "{line} is not in {metrics}");
    }
    let compressed = status["compressed_bytes"].as_u64().context("it is no number")?;
    let compressed = swapmeet_protocol::Bytes(compressed).to_string();
    for command in ["status", "top --count 1"] {
        let page = pool.run(command)?;
        assert!(page.contains("COST") && page.contains(&compressed), "{page}");
    }
    Ok(())
}

#[test]
fn each_codec_is_used_and_zstd_is_the_default() -> Result<()> {
    let pool = pool(&[64; 2])?;
    let compressed_bytes = |options| {
        let _daemon = serve(&pool, options)?;
        write_text(&pool)?;
        let bytes = status_json(&pool, "tmp")?["compressed_bytes"].as_u64();
        pool.run("detach tmp").and(bytes.context("it is no number"))
    };
    let zstd = compressed_bytes("--compress zstd")?;
    let (lz4, none) = (compressed_bytes("--compress lz4")?, compressed_bytes("--compress none")?);
    assert!(zstd < lz4 && lz4 < 2 * MIB && none >= 4 * MIB, "{zstd}, {lz4}, {none}");
    assert_eq!(compressed_bytes("")?, zstd);
    Ok(())
}

#[test]
fn the_other_kinds_have_a_layout_and_a_cost_too() -> Result<()> {
    let (pool, _daemon) = served_volume(&[64; 2], "", "")?;
    let status = status_json(&pool, "db")?;
    assert_eq!((&status["layout"], &status["cost"]), (&json!("mirrored"), &json!(2.0)));
    pool.make_origin("slow", 16 * MIB)?;
    let _cache = pool.cache("slow", "")?;
    assert_eq!(status_json(&pool, "slow")?["layout"], "cache");
    Ok(())
}

#[test]
fn either_release_reads_the_status_of_the_other() -> Result<()> {
    let mut pool = pool(&[64; 3])?;
    let _scratch = serve(&pool, "")?;
    let programs = std::mem::replace(&mut pool.programs, released_programs().into());
    let status = pool.status("tmp")?;
    assert_eq!((&*status.kind, status.state), ("swap", State::Healthy));
    let _named = pool.attach("db", "--size 16M")?;
    pool.programs = programs;
    let status = status_json(&pool, "db")?;
    assert_eq!([&status["kind"], &status["layout"]], ["named", "mirrored"]);
    Ok(())
}

#[test]
fn flags_that_do_not_go_together_are_given_a_remedy() -> Result<()> {
    let pool = pool(&[16])?;
    for (command, remedy) in [
        ("scratch tmp --size 16M --layout mirrored --compress lz4", "Add --layout packed"),
        ("swap --size 16M --compress zstd", "Add --layout packed"),
        ("scratch tmp --size 16M --slab-size 4M", "Leave --slab-size out"),
        ("swap --size 16M --layout packed --slab-size 4M", "Leave --slab-size out"),
        ("scratch tmp --size 16M --layout mirrored --max 32M", "leave --max out"),
        ("scratch tmp --size 32M --max 16M", "--max is less than --size: 16 MiB against 32 MiB"),
        ("scratch tmp --size 0", "--size"),
        ("scratch tmp --size 16M --max 3T", "--max"),
        ("scratch tmp --size 16M --copies 5", "1..=4"),
        ("scratch tmp --size 16M --layout striped", "mirrored, packed"),
        ("scratch tmp --size 16M --compress gzip", "zstd, lz4, none"),
        ("scratch tmp", "--size"),
    ] {
        is_wrong_usage(&pool, command, &[remedy]);
    }
    assert!(!pool.path("run").exists());
    Ok(())
}

#[test]
fn a_table_describes_a_scratch_volume_and_keys_of_another_layout_give_way() -> Result<()> {
    let pool = pool(&[64; 3])?;
    let table = "[scratch.tmp]\nsize = '16M'\nnbd = 'tmp.nbd'\ncompress = 'none'\nlease = 'never'";
    fs::write(pool.path("config"), format!("slab-size = '4M'\n{table}"))?;
    for (flags, layout) in [("", "packed"), ("--layout mirrored", "mirrored")] {
        let _daemon =
            Daemon::start(pool.swapmeet(&format!("scratch tmp --config config {flags}")))?;
        write_text(&pool)?;
        let status = status_json(&pool, "tmp")?;
        assert_eq!(status["layout"], layout);
        assert_eq!(status["compressed_bytes"].as_u64() >= Some(4 * MIB), layout == "packed");
        pool.run("detach tmp")?;
    }
    for (line, problem) in [
        ("layout = 'mirrored'", "line 4: a mirrored volume has no compress"),
        ("slab-size = '4M'", "line 6: a packed volume has no slab-size"),
        ("layout = 'Packed'", "line 6: layout cannot be \"Packed\": choose from mirrored, packed"),
        ("priority = 1", "such as [swap]"),
    ] {
        fs::write(pool.path("config"), format!("{table}\n{line}"))?;
        is_wrong_usage(&pool, "scratch tmp --config config", &[problem]);
    }
    fs::write(pool.path("config"), "[swap]\nsize = '16M'\ncompress = 'lz4'")?;
    is_wrong_usage(&pool, "swap --config config", &["line 3", "write layout = \"packed\""]);

    let mut example = pool.swapmeet("scratch tmp --size 16M --max 1G --nbd tmp.nbd --config");
    example.arg(EXAMPLE);
    let _daemon = Daemon::start(example)?;
    assert_eq!(status_json(&pool, "tmp")?["layout"], "packed");
    Ok(())
}

#[test]
fn too_little_room_in_the_pool_or_the_run_directory_is_explained() -> Result<()> {
    let pool = pool(&[64; 2])?;
    for layout in LAYOUTS {
        let words = format!("scratch tmp --nbd tmp.nbd --layout {layout}");
        refuses(&pool, &format!("{words} --size 1G"), &["--size", "lend more"]);
        expect_nothing_left(&pool)?;

        // A limit on the size of files stands in for a full run directory.
        let scratch = pool.swapmeet(&format!("{words} --size 16M"));
        let mut limited = pool.tool("env --ignore-signal=XFSZ prlimit --fsize=8192");
        limited.arg(scratch.get_program()).args(scratch.get_args());
        limited.envs(scratch.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let error = text_of(&mut limited).expect_err("the state file is too large").to_string();
        assert!(error.contains("Give --run-dir a tmpfs with more room"), "{error}");
        expect_nothing_left(&pool)?;
    }
    Ok(())
}

#[test]
fn the_help_and_the_completions_offer_scratch_and_no_hidden_command() -> Result<()> {
    let pool = pool(&[16])?;
    let bare = pool.swapmeet("").output()?;
    assert_eq!(bare.status.code(), Some(2));
    for text in [String::from_utf8(bare.stderr)?, pool.run("completions fish")?] {
        assert!(text.contains("scratch") && !text.contains("relay-log"), "{text}");
    }
    pool.run("manual share")?;
    assert!(fs::read_to_string(pool.path("share/man/man1/swapmeet-scratch.1"))?.contains("zstd"));
    Ok(())
}
