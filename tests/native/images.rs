//! `export` and `import` carry a volume through a raw image, whole or not at all.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Stdio};

use anyhow::Result;
use swapmeet_lab::local::LocalPool;
use swapmeet_lab::{MIB, PAGE, Signal, wait_until};
use swapmeet_tests::{programs, released_programs};

use crate::{PAGES, corrupt, detached_volume, pool, refuses};

fn unfinished_files(pool: &LocalPool) -> Result<usize> {
    Ok(pool.script("ls")?.lines().filter(|it| it.contains("incomplete")).count())
}

#[test]
fn the_manual_carries_a_sparse_volume_through_a_shutdown_of_the_whole_pool() -> Result<()> {
    let manual = include_str!("../../docs/operating.md");
    let block = |words| {
        let mut blocks = manual.split("```").filter_map(|it| it.strip_prefix("sh\n"));
        blocks.find(|it| it.contains(words)).unwrap().replace("sudo ", "").replace("/backup/", "")
    };
    // The volume and its donors are the first release's.
    let mut pool = LocalPool::start(released_programs(), &[256; 2])?;
    pool.run("create db --size 256M")?;
    let mut daemon = pool.attach("db", "")?;
    pool.connect("db")?.write(30_000..30_256, 1)?;
    pool.programs = programs().into();
    refuses(&pool, "export db db.img", &["attached on", "Detach"]);
    pool.run("detach db")?;
    daemon.wait()?;

    pool.script(&block("swapmeet export"))?;
    let image = fs::metadata(pool.path("db.img"))?;
    assert_eq!((image.len(), image.blocks() * 512 / MIB, image.mode() & 0o77), (256 * MIB, 1, 0));
    pool.run("delete db")?;
    for donor in &mut pool.donors {
        donor.signal(Signal::TERM)?;
        assert!(donor.wait()?.success());
    }
    for (donor, name) in ["a", "b"].into_iter().enumerate() {
        pool.restart_donor(donor, name, "--lend 256M")?;
    }
    pool.wait_for_donors()?;
    pool.script(&block("swapmeet import"))?;

    for release in [released_programs(), programs()] {
        pool.programs = release.into();
        let mut daemon = pool.attach("db", "")?;
        let status = pool.status("db")?;
        assert_eq!(
            (status.size_bytes, status.written_bytes, status.is_new),
            (256 * MIB, MIB, false)
        );
        pool.connect("db")?.verify(30_000..30_256, 1)?;
        pool.connect("db")?.verify(0..30_000, 0)?;
        pool.run("detach db")?;
        daemon.wait()?;
        assert!(!daemon.log()?.contains("agreement"), "the checksums were not saved");
    }
    Ok(())
}

#[test]
fn an_image_of_any_size_goes_through_files_redirections_and_pipes() -> Result<()> {
    let pool = pool(&[128; 3])?;
    pool.script(
        "head -c 5000001 /dev/urandom >odd; truncate -s +3000000 odd; echo end >>odd
         swapmeet import small odd; swapmeet import large - --size 20M --copies 3 <odd
         swapmeet export small - | swapmeet import piped - --size 16M
         swapmeet export piped - >redirected; swapmeet export large - | cat >streamed
         echo -n before >appended; swapmeet export small - >>appended
         truncate -s 16M odd; cmp odd redirected; cmp -i 0:6 odd appended
         truncate -s 20M odd; cmp odd streamed",
    )?;
    assert!(fs::metadata(pool.path("redirected"))?.blocks() * 512 < 6 * MIB);
    let volumes = pool.survey()?.volumes;
    let volumes =
        Vec::from_iter(volumes.iter().map(|it| (&*it.name, it.size_bytes / MIB, it.copies)));
    assert_eq!(volumes, [("large", 20, 3), ("piped", 16, 2), ("small", 16, 2)]);
    Ok(())
}

#[test]
fn an_image_that_is_short_or_compressed_is_imported_with_a_warning() -> Result<()> {
    let log = pool(&[16; 2])?.script(
        "seq 1000 | gzip >image; cat image | swapmeet import db - --size $(wc -c <image) 2>&1",
    )?;
    assert!(
        log.contains("looks like a gzip file") && log.contains("The rest of its 16 MiB is zeros"),
        "{log}"
    );
    Ok(())
}

#[test]
fn an_import_of_which_some_donors_have_kept_nothing_is_not_served() -> Result<()> {
    let mut pool = pool(&[8; 2])?;
    pool.script("echo data >image; swapmeet import db image --copies 1")?;
    pool.restart_donor(1, "b", "--lend 8M")?;
    pool.wait_for_donors()?;
    for command in ["attach db --nbd db.nbd", "export db copy"] {
        refuses(&pool, command, &["import it again"]);
    }
    Ok(())
}

#[test]
fn a_mistake_is_explained_and_changes_nothing() -> Result<()> {
    let pool = detached_volume(&[40; 2])?;
    pool.script("echo precious >notes; touch empty; truncate -s 17M large; ln -s notes link")?;
    for (command, words) in [
        ("export db notes", "--force"),
        ("export db /dev/null --force", "not a regular file"),
        ("export db . --force", "not a regular file"),
        ("export db new/", "Name a file"),
        ("export db no/such", "another place"),
        ("export other notes --force", "no volume called other"),
        ("import db notes", "already exists"),
        ("import new missing", "No such file"),
        ("import new empty", "empty"),
        ("import new .", "directory"),
        ("import new large --size 16M", "Raise --size"),
        ("import new large --size 1G", "lend more"),
    ] {
        refuses(&pool, command, &[words]);
    }
    for (script, words) in [
        ("cat large | swapmeet import new -", "--size"),
        ("cat large | swapmeet import new - --size 16M", "more than 16 MiB"),
        ("cat large | swapmeet import new - --size 18M", "cut off"),
        ("head -c 16777215 large | swapmeet import new - --size 16M", "cut off"),
        ("swapmeet export db - >/dev/full", "No space"),
    ] {
        let error = format!("{:#}", pool.script(script).unwrap_err());
        assert!(error.split_once("error: ").is_some_and(|it| it.1.contains(words)), "{error}");
    }
    assert_eq!(
        (&*fs::read_to_string(pool.path("notes"))?, unfinished_files(&pool)?),
        ("precious\n", 0)
    );
    wait_until("only the first volume is left", || Ok(pool.survey()?.held_bytes() == 32 * MIB))?;
    pool.script("swapmeet export db link --force; test -L link; swapmeet export db - | cmp - notes")
        .map(drop)
}

#[test]
fn an_export_takes_each_page_from_a_good_copy_and_leaves_no_file_if_there_is_none() -> Result<()> {
    let mut pool = detached_volume(&[16; 2])?;
    pool.run("export db good")?;
    pool.donors[1].signal(Signal::STOP)?;
    refuses(&pool, "export db bad", &["do not answer: b"]);
    pool.script("swapmeet export db - --accept-loss 2>log | cmp - good; grep 'only to b' log")?;
    pool.donors[1].signal(Signal::CONT)?;
    corrupt(&pool.donors[0], 4010)?;
    corrupt(&pool.donors[1], 4020)?;
    pool.script("swapmeet export db - | cmp - good")?;
    pool.donors[1].kill();
    corrupt(&pool.donors[0], 4000)?;
    refuses(
        &pool,
        "export db bad --accept-loss",
        &["no copy in reach", &format!("byte {}", 4000 * PAGE)],
    );
    assert!(!pool.path("bad").exists() && unfinished_files(&pool)? == 0);
    Ok(())
}

#[test]
fn an_export_keeps_writers_out_survives_a_donor_and_is_harmless_if_killed() -> Result<()> {
    let mut pool = detached_volume(&[16; 2])?;
    pool.run("export db good")?;
    let start = |pool: &LocalPool| {
        let mut export = pool.swapmeet("export db -").stdout(Stdio::piped()).spawn()?;
        let mut image = vec![0; 1 << 20];
        export.stdout.as_mut().unwrap().read_exact(&mut image)?;
        anyhow::Ok((export, image))
    };
    let (mut export, _) = start(&pool)?;
    refuses(&pool, "attach db --nbd db.nbd --force", &["exporting"]);
    export.kill()?;
    export.wait()?;
    let mut daemon = pool.attach("db", "")?;
    pool.connect("db")?.verify(PAGES, 1)?;
    pool.run("detach db")?;
    daemon.wait()?;
    assert!(!daemon.log()?.contains("agreement"), "the checksums are gone");

    let (export, first) = start(&pool)?;
    pool.donors[0].kill();
    let rest = export.wait_with_output()?;
    assert!(rest.status.success() && [first, rest.stdout].concat() == fs::read(pool.path("good"))?);
    Ok(())
}

#[test]
fn an_import_outlasts_a_freeze_and_leaves_nothing_if_it_or_a_donor_is_killed() -> Result<()> {
    let mut pool = pool(&[16; 2])?;
    let half = vec![7; 8 << 20];
    let start = |pool: &LocalPool| {
        let mut import = pool.swapmeet("import db - --size 16M").stdin(Stdio::piped()).spawn()?;
        import.stdin.as_mut().unwrap().write_all(&half)?;
        anyhow::Ok(import)
    };
    let finish = |mut import: Child| {
        let _if_it_has_failed = import.stdin.take().unwrap().write_all(&half);
        import.wait().map(|status| status.success())
    };
    let is_empty =
        |pool: &LocalPool| pool.survey().map(|it| it.volumes.is_empty() && it.held_bytes() == 0);
    for signal in [Signal::INT, Signal::KILL] {
        let mut import = start(&pool)?;
        refuses(&pool, "attach db --nbd db.nbd", &["no volume called db"]);
        let _keeps_the_pipe_open = import.stdin.take();
        rustix::process::kill_process(rustix::process::Pid::from_child(&import), signal)?;
        assert!(!import.wait()?.success());
        wait_until("the donors have freed the volume", || is_empty(&pool))?;
    }
    let import = start(&pool)?;
    pool.restart_donor(1, "b", "--lend 16M")?;
    assert!(!finish(import)?);
    wait_until("the other donor has freed the volume", || is_empty(&pool))?;

    let import = start(&pool)?;
    pool.donors[1].signal(Signal::STOP)?;
    std::thread::scope(|scope| {
        let finished = scope.spawn(|| finish(import));
        std::thread::sleep(std::time::Duration::from_secs(3));
        pool.donors[1].signal(Signal::CONT)?;
        assert!(finished.join().unwrap()?);
        anyhow::Ok(())
    })?;
    pool.donors[0].kill();
    pool.join = pool.donors[1].line.clone();
    pool.run("export db image --accept-loss")?;
    assert!(fs::read(pool.path("image"))? == half.repeat(2));
    Ok(())
}
