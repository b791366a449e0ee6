//! What `status` reports as the transport to each donor.

use anyhow::Result;
use swapmeet_lab::wait_until;

use crate::served_volume;

#[test]
fn a_donor_that_was_never_reached_has_no_transport() -> Result<()> {
    let (mut pool, daemon) = served_volume(&[16; 2], "", "")?;
    let worker = pool.status("db")?.worker_pid;
    pool.donors[1].kill();
    daemon.kill_worker()?;
    wait_until("a new worker has reached the living donor", || {
        let status = pool.status("db")?;
        Ok(status.worker_pid != worker && status.donors.iter().any(|it| it.reachable))
    })?;
    let donors = pool.status("db")?.donors;
    let mut transports = Vec::from_iter(donors.iter().map(|it| (&*it.name, &*it.transport)));
    transports.sort_unstable();
    assert_eq!(transports, [("a", "tcp"), ("b", "none")]);
    Ok(())
}
