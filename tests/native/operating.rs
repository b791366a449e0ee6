//! What an operator sets up and looks at: the configuration, metrics, `top` and `doctor`.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::process::Stdio;

use anyhow::{Context, Result};
use swapmeet_lab::local::{Daemon, LocalPool};
use swapmeet_lab::{MIB, PATIENCE, text_of, wait_until};

use crate::{PAGES, pool, served_volume};

const ALERTS: &str = include_str!("../../packaging/alerts.yml");
const ALERT_TESTS: &str = include_str!("../../packaging/alerts-test.yml");
const DASHBOARD: &str = include_str!("../../packaging/dashboard.json");
pub(crate) const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/config.toml");

#[test]
fn a_unit_needs_only_the_file_which_its_workers_never_read() -> Result<()> {
    let mut pool = pool(&[32; 2])?;
    let key = fs::read_to_string(pool.path("key"))?;
    fs::write(pool.path("key"), key.replace('\n', "") + "\r\n")?;
    let join = std::mem::take(&mut pool.join);
    let file = format!(
        "\u{feff}join = [\"{join}\"]\r\n[volume.db]\r\nsize = \"16 MiB\"\r\nnbd = \"db.nbd\"\r\n"
    );
    fs::write(pool.path("config"), file)?;
    let systemd = UnixDatagram::bind(pool.path("notify"))?;
    systemd.set_read_timeout(Some(PATIENCE))?;
    let mut attach = pool.swapmeet("attach db --config config --copies 1");
    attach.env("NOTIFY_SOCKET", pool.path("notify"));
    let (daemon, mut word) = (Daemon::start(attach)?, [0; 7]);
    systemd.recv(&mut word)?;
    assert_eq!(&word, b"READY=1");
    let status = pool.status("db")?;
    assert_eq!((status.size_bytes, status.copies), (16 * MIB, 1));
    pool.connect("db")?.write(PAGES, 1)?;

    fs::write(pool.path("config"), "\n\njion = 1")?;
    daemon.kill_worker()?;
    pool.status("db")?;
    pool.connect("db")?.verify(PAGES, 1)?;
    let refusal = pool.swapmeet("pool --config config").output()?;
    let error = String::from_utf8(refusal.stderr)?;
    assert!(
        refusal.status.code() == Some(2) && error.contains("line 3") && error.contains("\"join\"")
    );

    assert!(pool.run("status --config config")?.contains("healthy"));

    // The donors named in the environment override those of the example file.
    pool.join = join;
    assert!(text_of(pool.swapmeet("pool --config").arg(EXAMPLE))?.contains("db"));
    assert!(text_of(pool.swapmeet("pool").env("SWAPMEET_CONFIG", ""))?.contains("db"));
    pool.run("detach db --config config").map(drop)
}

#[test]
fn metrics_follow_the_volume_and_have_all_that_the_alerts_and_the_dashboard_use() -> Result<()> {
    let (mut pool, daemon) = served_volume(&[16; 2], "", "--metrics 127.0.0.1:0")?;
    pool.add_donor("c", "--lend 16M --listen 127.0.0.1:0 --metrics 127.0.0.1:0")?;
    pool.run("drain b")?;
    let _says_nothing = TcpStream::connect(metrics_address(&daemon)?)?;
    let both = scrape(&daemon)? + &scrape(&pool.donors[2])? + &pool.run("pool --prometheus")?;
    for line in [
        "memserver_lend_bytes{donor=\"c\"} 16777216",
        "swapmeet_state{volume=\"db\",state=\"healthy\"} 1",
        "swapmeet_io_bytes_total{volume=\"db\",op=\"write\"} 16777216",
        "swapmeet_io_duration_seconds_bucket{volume=\"db\",op=\"write\",le=\"+Inf\"} 256",
    ] {
        assert!(both.lines().any(|it| it == line), "{line} is not in {both}");
    }
    serde_json::from_str::<serde_json::Value>(DASHBOARD)?;
    let users = [ALERTS, DASHBOARD].concat();
    let words = users.split(|it: char| !it.is_ascii_lowercase() && it != '_');
    // Offloading needs root and cgroups, so a lab scenario looks for its metric.
    let words = words.filter(|&it| it != "swapmeet_offload_paused");
    for name in words.filter(|it| it.starts_with("swapmeet_") || it.starts_with("memserver_")) {
        let is_there = ["{", " "].iter().any(|next| both.contains(&format!("\n{name}{next}")));
        assert!(is_there, "there is no {name}");
    }
    pool.donors[0].kill();
    wait_until("the volume is degraded", || Ok(scrape(&daemon)?.contains("state=\"degraded\"} 1")))
}

/// `.ci/run` has `promtool` run those tests.
#[test]
fn every_alert_has_a_test_in_which_it_fires() {
    let alerts =
        Vec::from_iter(ALERTS.lines().filter_map(|it| it.trim().strip_prefix("- alert: ")));
    assert!(alerts.len() > 9);
    for alert in alerts {
        assert!(
            ALERT_TESTS
                .contains(&format!("ALERTS{{alertname=\"{alert}\", alertstate=\"firing\"}}")),
            "{alert}"
        );
    }
}

fn metrics_address(daemon: &Daemon) -> Result<String> {
    daemon.wait_for_log("/metrics")?;
    let log = daemon.log()?;
    let address = log.split_once("http://").and_then(|(_, rest)| rest.split_once('/'));
    Ok(address.context("there is no address")?.0.to_owned())
}

pub(crate) fn scrape(daemon: &Daemon) -> Result<String> {
    let (mut stream, mut reply) = (TcpStream::connect(metrics_address(daemon)?)?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: it\r\n\r\n")?;
    stream.read_to_string(&mut reply)?;
    assert!(reply.starts_with("HTTP/1.1 200 "), "{reply}");
    Ok(reply)
}

#[test]
fn top_shows_the_load_and_every_table_survives_a_closed_pipe() -> Result<()> {
    let (mut pool, _daemon) = served_volume(&[16; 2], "", "")?;
    let mut page = String::new();
    pool.under_load("db", PAGES.end, |pool| {
        page = pool.run("top --count 1 --interval 4s")?;
        Ok(())
    })?;
    let row = page.lines().find(|line| line.starts_with("db")).context("there is no row")?;
    let reads: u64 = row.split_whitespace().nth(4).context("the row is short")?.parse()?;
    assert!(reads > 0 && page.contains("PRICE") && page.contains(&pool.join), "{page}");
    for command in ["status", "pool", "top", "doctor", "completions bash"] {
        let (reader, writer) = std::io::pipe()?;
        drop(reader);
        let output = pool.swapmeet(command).stdout(writer).stderr(Stdio::piped()).output()?;
        assert!(output.status.success(), "{command}: {output:?}");
    }
    Ok(())
}

#[test]
fn the_doctor_gives_each_problem_a_command() -> Result<()> {
    let (mut pool, other_pool) = (pool(&[16; 2])?, pool(&[16])?);
    let examine = |pool: &LocalPool| -> Result<(bool, String)> {
        let output = pool.swapmeet("doctor").output()?;
        Ok((output.status.success(), String::from_utf8(output.stdout)?))
    };
    let (has_passed, findings) = examine(&pool)?;
    assert!(has_passed && findings.matches("It answers").count() == 2, "{findings}");

    fs::set_permissions(pool.path("key"), Permissions::from_mode(0o644))?;
    pool.donors[1].kill();
    pool.join = [&pool.donors[0].line, &pool.donors[1].line, &other_pool.join]
        .map(String::as_str)
        .join(",");
    let (has_passed, findings) = examine(&pool)?;
    let lines = Vec::from_iter(findings.lines());
    let problems = lines.array_windows().filter(|[line, _]| line.starts_with("PROBLEM"));
    let mut fixes = Vec::from_iter(problems.filter_map(|[_, fix]| fix.split_whitespace().nth(2)));
    fixes.sort_unstable();
    assert!(!has_passed && fixes == ["127.0.0.1", "chmod", "scp"], "{findings}");
    Ok(())
}
