//! PostgreSQL, set up as the manual says, loses a donor and then its own host, and no transaction.
//! It grows under load, and comes back whole from a backup after a reboot of the pool.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use swapmeet_lab::{
    Guest, KernelVersion, Lab, MIB, PATIENCE, Plan, Pool, PoolStatus, PoolVolume, Served, Signal,
    wait_until,
};
use swapmeet_tests::{check, in_lab};

use crate::observe::{Pages, expect_io_error, expect_no_failed_request, freeze, pages_held};

const MANUAL: &str = include_str!("../../docs/postgresql.md");
const PRELUDE: &str = "cd /; PATH=$PATH:$(echo /usr/lib/postgresql/*/bin | tr ' ' :)";
const AS_POSTGRES: &str = "runuser -u postgres --";
const CLIENTS: [u32; 2] = [0, 1];

#[test]
#[ignore = "it is lengthy"]
fn a_named_volume_survives_its_host() -> Result<()> {
    in_lab(Plan { borrower_mib: 384, ..Plan::with_donors(3) }, |lab| {
        let pool = Pool::start(lab, 128)?;
        lab.borrower().run(&pool.command("create small --size 16M --copies 3"))?;
        check!((lab, &pool) =>
            a_borrower_that_is_frozen_taken_over_and_woken_changes_no_byte,
            a_borrower_that_is_cut_off_until_a_tender_has_had_the_volume_goes_on,
        );
        pool.attach(lab.borrower(), "small")?.write(0..64, 4)?;
        let borrower = &lab.borrower().reboot()?;
        check!((lab, &pool, borrower) =>
            a_host_that_has_rebooted_attaches_with_no_flag,
            postgresql_recovers_on_another_host_with_every_transaction,
        );
        Ok(())
    })
}

fn a_borrower_that_is_frozen_taken_over_and_woken_changes_no_byte(
    (lab, pool): (&Lab, &Pool),
) -> Result<()> {
    let mut old = pool.attach(lab.borrower(), "small")?;
    old.write(0..64, 1)?;
    let worker = old.status()?.worker_pid;
    freeze(lab.borrower(), worker)?;
    let late_write = old.start("write", 0..64, 2)?;

    let new = pool.serve(&lab.donors()[0], "small", "attach small --force")?;
    new.write(0..32, 3)?;
    lab.borrower().run(&format!("kill -CONT {worker}"))?;
    expect_io_error(late_write)?;
    old.daemon.wait_for_log("taken over by donor1")?;
    let expected = Vec::from_iter((0..64).map(|page| (page, if page < 32 { 3 } else { 1 })));
    // The first donor's own memory is not searched, since it is a borrower too.
    for donor in 1..3 {
        assert_eq!(pages_held(lab, pool, donor)?, expected);
    }
    old.detach()?;
    new.verify(0..32, 3)?;
    new.verify(32..64, 1)?;
    new.detach()
}

fn a_borrower_that_is_cut_off_until_a_tender_has_had_the_volume_goes_on(
    (lab, pool): (&Lab, &Pool),
) -> Result<()> {
    let mut volume = pool.attach(lab.borrower(), "small")?;
    lab.borrower().cut_link();
    let mut write = volume.start("write", 0..32, 5)?;
    wait_until("the volume is detached", || {
        let json = lab.donors()[0].run(&pool.command("pool --json"))?;
        let PoolVolume { host, tender, .. } =
            &serde_json::from_str::<PoolStatus>(&json)?.volumes[0];
        Ok(host.is_none() && tender.is_none())
    })?;
    lab.borrower().restore_link();
    write.succeed()?;
    volume.daemon.wait_for_log("took the volume back")?;
    volume.verify(0..32, 5)?;
    volume.verify(32..64, 1)?;
    assert_eq!(volume.status()?.queue_allocations, 0);
    volume.detach()
}

fn a_host_that_has_rebooted_attaches_with_no_flag(
    (_, pool, borrower): (&Lab, &Pool, &Guest),
) -> Result<()> {
    let volume = pool.attach(borrower, "small")?;
    volume.verify(0..64, 4)?;
    volume.detach()?;
    borrower.run(&pool.command("delete small")).map(drop)
}

fn postgresql_recovers_on_another_host_with_every_transaction(
    (lab, pool, borrower): (&Lab, &Pool, &Guest),
) -> Result<()> {
    let [_, _, start, _, _, recover] = manual();
    let (client, victim, next_host) = (&lab.donors()[0], &lab.donors()[1], &lab.donors()[2]);
    let first = set_up(pool, borrower)?;
    let mut bench = start_clients(client, borrower)?;
    wait_for_commits(&first)?;
    victim.kill();
    thread::sleep(Duration::from_secs(6));
    wait_for_commits(&first)?;
    expect_no_failed_request(borrower)?;
    borrower.kill();
    bench.wait(PATIENCE)?;

    let second = pool.attach(next_host, "pg")?;
    run_steps(&second, &["mount -t tmpfs tmpfs /srv", recover, start])?;
    for number in CLIENTS {
        let seen = client.run(&format!("grep -c '^{number} ' /run/pgbench_log.*"))?;
        let (seen, found) = (seen.trim().parse::<u64>()?, committed(&second, number)?);
        println!("client {number} saw {seen} transactions commit, and {found} were recovered");
        assert!(seen > 0 && (seen..=seen + 1).contains(&found));
    }
    check_and_stop(&second)?;
    expect_no_failed_request(next_host)
}

#[test]
#[ignore = "it is lengthy"]
fn postgresql_grows_under_load_and_is_restored_after_a_reboot_of_the_pool() -> Result<()> {
    let plan = Plan { kernel: KernelVersion::Newest, borrower_mib: 512, ..Plan::with_donors(3) };
    in_lab(Plan { donor_mib: 448, ..plan }, |lab| {
        let ([_, _, start, _, grow, recover], borrower) = (manual(), lab.borrower());
        let pool = Pool::start(lab, 192)?;
        let volume = set_up(&pool, borrower)?;
        let mut bench = start_clients(borrower, borrower)?;
        wait_for_commits(&volume)?;
        let (set, resize) = grow.split_once('\n').context("the manual has two commands")?;
        borrower.run(&pool.command(set.trim_start_matches("swapmeet ")))?;
        run_steps(&volume, &[resize])?;
        let size = run_steps(&volume, &["df --output=size --block-size=1 /srv/pg | tail -1"])?;
        assert!(size.trim().parse::<u64>()? > 128 * MIB, "{size}");
        assert_eq!(volume.status()?.held_bytes, 3 * 192 * MIB);
        wait_for_commits(&volume)?;
        assert!(bench.is_running(), "a transaction has failed");
        bench.signal(Signal::KILL)?;
        bench.wait(PATIENCE)?;
        let transactions = check_and_stop(&volume)?;
        volume.detach()?;
        borrower.run(&pool.command("export pg /srv/pg.img"))?;

        let donors = lab.donors().iter().map(Guest::reboot).collect::<Result<Vec<_>>>()?;
        let pool = Pool::start_on(lab, &Vec::from_iter(&donors), 192, |it| it.ipv4().into())?;
        borrower.run(&pool.command("import pg /srv/pg.img"))?;
        let volume = pool.attach(borrower, "pg")?;
        run_steps(&volume, &["rm /srv/pg.img", recover, start])?;
        assert_eq!(check_and_stop(&volume)?, transactions);
        expect_no_failed_request(borrower)
    })
}

/// The manual's blocks of commands.
fn manual() -> [&'static str; 6] {
    let blocks = Vec::from_iter(MANUAL.split("```").filter_map(|it| it.strip_prefix("sh\n")));
    blocks.try_into().expect("the manual has six blocks")
}

/// Creates and attaches the volume, and starts PostgreSQL on it, with pgbench's tables.
fn set_up<'lab>(pool: &Pool<'lab>, borrower: &'lab Guest) -> Result<Served<'lab>> {
    let [volume, set_up, start, tablespace, ..] = manual();
    let (create, attach) =
        volume.trim().split_once("\nswapmeet ").context("the manual attaches the volume")?;
    borrower.run(&pool.command(create.trim_start_matches("swapmeet ")))?;
    let volume = pool.serve(borrower, "pg", attach)?;
    let settings = "cat >>/srv/pg/data/postgresql.conf <<END
listen_addresses = '*'
shared_buffers = 8MB
max_wal_size = 16MB
min_wal_size = 4MB
END
echo 'host all all 192.0.2.0/24 trust' >>/srv/pg/data/pg_hba.conf";
    let fill =
        format!("{AS_POSTGRES} pgbench -qi -I dtGp --tablespace fast --index-tablespace fast");
    run_steps(&volume, &["mount -t tmpfs tmpfs /srv", set_up, settings, start, tablespace, &fill])?;
    Ok(volume)
}

/// How many transactions of pgbench's client number `client` the database has.
fn committed(volume: &Served, client: u32) -> Result<u64> {
    let query = format!("SELECT count(*) FROM pgbench_history WHERE filler = '{client}'");
    Ok(run_steps(volume, &[&format!("{AS_POSTGRES} psql -Atc \"{query}\"")])?.trim().parse()?)
}

fn wait_for_commits(volume: &Served) -> Result<()> {
    let before = committed(volume, 0)?;
    wait_until("transactions commit", || Ok(committed(volume, 0)? > before + 20))
}

/// Checks the database's balances, indexes and checksums, stops it, and unmounts the volume.
/// Returns how many transactions the first client has committed.
fn check_and_stop(volume: &Served) -> Result<u64> {
    let sums =
        "SELECT sum(abalance) = (SELECT sum(delta) FROM pgbench_history) FROM pgbench_accounts";
    assert_eq!(run_steps(volume, &[&format!("{AS_POSTGRES} psql -Atc '{sums}'")])?, "t\n");
    run_steps(
        volume,
        &[&format!("{AS_POSTGRES} pg_amcheck --install-missing --heapallindexed postgres")],
    )?;
    let transactions = committed(volume, 0)?;
    let stop = format!(
        "{AS_POSTGRES} pg_ctl stop -D /srv/pg/data
         {AS_POSTGRES} pg_checksums --check -D /srv/pg/data; umount /srv/pg"
    );
    run_steps(volume, &[&stop]).map(|_| transactions)
}

/// Runs the shell commands `steps` on the guest that serves `volume`, with `$DEVICE` set to its
/// device.
fn run_steps(volume: &Served, steps: &[&str]) -> Result<String> {
    volume.borrower.run(&format!("{PRELUDE}; DEVICE={}\n{}", volume.device, steps.join("\n")))
}

/// Starts pgbench's clients on `guest`. They run the usual script, but put their number in each
/// history row, and log each commit on `guest`, which outlives the server.
fn start_clients<'lab>(guest: &'lab Guest, server: &Guest) -> Result<swapmeet_lab::Process<'lab>> {
    guest.run(&format!(
        "{PRELUDE}; pgbench --show-script tpcb-like 2>&1 |
         sed 's/mtime)/mtime, filler)/; s/CURRENT_TIMESTAMP/&, :client_id/' >/run/script.sql"
    ))?;
    guest.spawn(&format!(
        "pgbench -n -c {} -T 900 -f /run/script.sql --log --log-prefix /run/pgbench_log \
         'host={} user=postgres keepalives_idle=2 keepalives_interval=1 tcp_user_timeout=10000'",
        CLIENTS.len(),
        server.ipv4()
    ))
}
