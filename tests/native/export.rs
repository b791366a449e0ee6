//! The NBD export works with the usual clients: libnbd's tools, QEMU and fio.

use std::os::unix::fs::{FileExt, PermissionsExt};
use std::process::Command;
use std::{fs, thread};

use anyhow::{Result, ensure};
use swapmeet_lab::local::{Daemon, LocalPool};
use swapmeet_lab::{MIB, Signal, State};
use swapmeet_tests::check;

use crate::{PAGES, pool, refuses};

const SIZE_BYTES: u64 = 96 * MIB;

struct Export<'a> {
    pool: &'a LocalPool,
    uri: &'a str,
}

#[test]
fn the_usual_clients_pass_before_and_after_a_move_to_another_run_directory() -> Result<()> {
    let mut pool = pool(&[128; 3])?;
    pool.run(&format!("create db --size {SIZE_BYTES}"))?;
    for (round, run_dir) in ["first", "second"].into_iter().enumerate() {
        pool.run_dir = run_dir;
        let mut daemon = pool.attach("db", "--queues 2")?;
        let export = Export { pool: &pool, uri: &daemon.line };
        if round > 0 {
            check!(&export => the_export_equals_the_image);
        }
        check!(&export =>
            nbdinfo_shows_the_exports_abilities,
            qemu_io_passes_unaligned_and_large_requests,
            fio_verifies_on_several_connections,
            nbdcopy_stores_random_and_sparse_data,
            the_export_equals_the_image,
        );
        let status = pool.status("db")?;
        assert_eq!(
            (status.state, &*status.kind, &status.device),
            (State::Healthy, "named", &daemon.line)
        );
        assert_eq!((status.checksum_errors, status.queue_allocations), (0, 0));
        assert!(status.written_bytes < SIZE_BYTES / 2, "the holes were filled");
        pool.run("detach db")?;
        assert!(daemon.wait()?.success() && !pool.path("db.nbd").exists());
    }
    Ok(())
}

#[test]
fn unaligned_writes_to_one_page_from_several_connections_all_last() -> Result<()> {
    let pool = pool(&[16; 2])?;
    pool.run("create db --size 16M")?;
    let _daemon = pool.attach("db", "--queues 2")?;
    let write_every_fourth = |writer: u8| {
        let mut export = pool.connect("db")?;
        let mut offsets = (u64::from(writer) * 100..40_000).step_by(400);
        offsets.try_for_each(|offset| export.write_at(offset, &[writer + 1; 100]))
    };
    thread::scope(|scope| {
        let writers = [0, 1, 2, 3].map(|writer| scope.spawn(move || write_every_fourth(writer)));
        writers.into_iter().try_for_each(|writer| writer.join().unwrap())
    })?;
    let mut found = vec![0; 40_000];
    pool.connect("db")?.read_at(0, &mut found)?;
    assert!(found == [1, 2, 3, 4].map(|writer| [writer; 100]).concat().repeat(100));
    Ok(())
}

#[test]
fn a_client_holds_off_a_detach_but_not_a_signal_and_loses_nothing() -> Result<()> {
    let pool = pool(&[16; 2])?;
    pool.run("create db --size 16M")?;
    let mut daemon = pool.attach("db", "")?;
    let mut export = pool.connect("db")?;
    refuses(&pool, "detach db", &["clients are connected", "--force"]);
    export.write(PAGES, 1)?;
    daemon.signal(Signal::TERM)?;
    assert!(daemon.wait()?.success() && export.verify(PAGES, 1).is_err());

    let mut daemon = pool.attach("db", "")?;
    let mut export = pool.connect("db")?;
    export.verify(PAGES, 1)?;
    export.write(PAGES, 2)?;
    pool.run("detach db --force")?;
    daemon.wait()?;
    let _daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 2)
}

#[test]
fn a_forced_detach_in_mid_write_leaves_every_page_readable() -> Result<()> {
    let pool = pool(&[16; 2])?;
    pool.run("create db --size 16M")?;
    for _ in 0..5 {
        let _daemon = pool.attach("db", "")?;
        let mut export = pool.connect("db")?;
        export.read_at(0, &mut vec![0; 16 << 20])?;
        export.write(PAGES, 1)?;
        thread::scope(|scope| {
            scope.spawn(move || (2..).try_for_each(|version| export.write(PAGES, version)));
            pool.run("detach db --force")
        })?;
    }
    Ok(())
}

#[test]
fn the_socket_is_private_may_have_any_name_and_replaces_no_file() -> Result<()> {
    let pool = pool(&[32; 2])?;
    pool.run("create db --size 16M")?;
    pool.run("create other --size 16M")?;
    fs::write(pool.path("notes"), "precious")?;
    refuses(&pool, "attach db --nbd notes", &["exists", "--nbd"]);
    refuses(&pool, &format!("attach db --nbd {}", "x".repeat(200)), &["short path"]);
    assert_eq!(fs::read_to_string(pool.path("notes"))?, "precious");

    drop(std::os::unix::net::UnixListener::bind(pool.path("a&b?%é"))?);
    let daemon = Daemon::start(pool.swapmeet("attach db --nbd a&b?%é"))?;
    assert_eq!(fs::metadata(pool.path("a&b?%é"))?.permissions().mode() & 0o777, 0o600);
    refuses(&pool, "attach other --nbd a&b?%é", &["exists"]);
    assert_eq!(
        Export { pool: &pool, uri: &daemon.line }.run("nbdinfo --size \"$URI\"")?,
        "16777216\n"
    );
    Ok(())
}

fn nbdinfo_shows_the_exports_abilities(export: &Export) -> Result<()> {
    let info: serde_json::Value =
        serde_json::from_str(&export.run("nbdinfo --json --list \"$URI\"")?)?;
    assert_eq!(info["protocol"], "newstyle-fixed");
    let info = &info["exports"][0];
    assert_eq!((&info["export-name"], &info["export-size"]), (&"db".into(), &SIZE_BYTES.into()));
    for ability in ["flush", "fua", "trim", "zero", "multi_conn"] {
        assert_eq!(info[format!("can_{ability}")], true, "{ability}");
    }
    let sizes =
        ["minimum", "preferred", "maximum"].map(|it| info[format!("block_size_{it}")].as_u64());
    assert_eq!(sizes, [1, 4096, 32 * MIB].map(Some));
    Ok(())
}

fn qemu_io_passes_unaligned_and_large_requests(export: &Export) -> Result<()> {
    let output = export.run(
        "qemu-io -f raw -d unmap \"$URI\" \
            -c 'write -P 1 0 40M' -c 'write -f -P 2 4095 2' -c 'write -P 3 2097000 70001' \
            -c 'write -z 8000 5000' -c 'discard 1M 64k' -c flush \
            -c 'read -P 1 0 4095' -c 'read -P 2 4095 2' -c 'read -P 1 4097 3903' \
            -c 'read -P 0 8000 5000' -c 'read -P 1 13000 1035576' -c 'read -P 0 1M 64k' \
            -c 'read -P 3 2097000 70001' -c 'read -P 1 2167001 39776039'",
    )?;
    ensure!(!output.contains("failed") && output.matches("ops;").count() == 13, "{output}");
    Ok(())
}

fn fio_verifies_on_several_connections(export: &Export) -> Result<()> {
    export.run(
        "fio --ioengine=nbd --uri=\"$URI\" --iodepth=32 --verify=crc32c --verify_fatal=1 \
             --name=small --rw=randwrite --bs=4k --offset=0 --size=16m \
             --name=mixed --rw=randwrite --bsrange=4k-1m --offset=16m --size=48m \
             --name=sectors --rw=randwrite --bsrange=512-9k --offset=64m --size=8m \
             --name=trims --rw=trimwrite --bs=64k --iodepth=1 --offset=80m --size=8m",
    )?;
    Ok(())
}

fn nbdcopy_stores_random_and_sparse_data(export: &Export) -> Result<()> {
    let image = fs::File::create(export.pool.path("image"))?;
    image.set_len(SIZE_BYTES)?;
    let mut rng = fastrand::Rng::with_seed(export.pool.run_dir.len() as u64);
    for _ in 0..40 {
        let mut bytes = vec![0; rng.usize(..1 << 20)];
        rng.fill(&mut bytes);
        image.write_all_at(&bytes, rng.u64(..SIZE_BYTES - MIB))?;
    }
    export.run("nbdcopy --flush image \"$URI\"").map(drop)
}

fn the_export_equals_the_image(export: &Export) -> Result<()> {
    export
        .run("nbdcopy \"$URI\" copy; cmp image copy; qemu-img compare -f raw -F raw image \"$URI\"")
        .map(drop)
}

impl Export<'_> {
    /// Runs a script that must succeed, in the pool's directory.
    fn run(&self, script: &str) -> Result<String> {
        let mut shell = Command::new("sh");
        swapmeet_lab::text_of(
            shell.args(["-ec", script]).env("URI", self.uri).current_dir(self.pool.path("")),
        )
    }
}
