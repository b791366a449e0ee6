//! Donors log who has asked for each change to a volume or to the pool.

use anyhow::Result;
use swapmeet_tests::{programs, released_programs};

use crate::pool;

#[test]
fn a_donor_logs_each_change_with_the_host_that_asked() -> Result<()> {
    let mut pool = pool(&[64; 2])?;
    pool.host = Some("one");
    pool.run("create db --size 16M")?;
    let _first = pool.attach("db", "")?;
    (pool.host, pool.run_dir) = (Some("two"), "elsewhere");
    let _second =
        swapmeet_lab::local::Daemon::start(pool.swapmeet("attach db --force --nbd two.nbd"))?;
    pool.run("detach db")?;
    pool.host = Some("three");
    for command in ["set db --size 32M --name data", "delete data", "drain a", "lend a 48M"] {
        pool.run(command)?;
    }
    pool.donors[1].kill();
    pool.run("forget b --yes")?;
    (pool.host, pool.programs) = (None, released_programs().into());
    pool.join = pool.donors[0].line.clone();
    pool.run("create old --size 16M --copies 1")?;
    pool.programs = programs().into();

    pool.donors[0].wait_for_log("create old")?;
    let log = pool.donors[0].log()?.replace(" at 127.0.0.1", "").replace(".0 MiB", " MiB");
    let mut trail = Vec::from_iter(log.lines().filter_map(|line| line.strip_prefix("audit: ")));
    trail.retain(|line| !line.starts_with("tend "));
    assert_eq!(
        trail,
        [
            "create db (named, 16 MiB in 2 copies), by one",
            "attach db, by one",
            "takeover of db from one, by two",
            "detach db, by two",
            "change db (16 MiB in 2 copies) to data (32 MiB in 2 copies), by three",
            "delete data, by three",
            "drain a, by three",
            "lend 48 MiB of a, by three",
            "forget b, by three",
            "create old (named, 16 MiB in 1 copy), by 127.0.0.1",
        ]
    );
    Ok(())
}
