//! A donor lives within what its NIC allows: its memory regions, its ports and its NUMA node.

use anyhow::{Result, ensure};
use swapmeet_lab::{Fabric, Lab, MIB, PATIENCE, Plan, Pool, Signal, State};
use swapmeet_tests::{check, in_lab};

use crate::observe::{Pages, expect_rdma, wait_until_no_slab_is_held};

#[test]
#[ignore = "it is lengthy"]
fn a_donor_lives_within_what_its_nic_allows() -> Result<()> {
    let plan = Plan { fabric: Some(Fabric::Iwarp), donor_nodes: 2, ..Plan::with_donors(2) };
    in_lab(plan, |lab| {
        check!(lab =>
            slabs_fill_the_nics_node_first_and_then_the_other,
            a_donor_that_runs_out_of_regions_says_so_and_is_passed_over,
            iwarp_finds_ports_that_tcp_has_not_taken,
        );
        Ok(())
    })
}

fn slabs_fill_the_nics_node_first_and_then_the_other(lab: &Lab) -> Result<()> {
    let donor = &lab.donors()[0];
    // Without a policy, memory would come from the CPU's first node, which is 0.
    donor.run("echo 1 >/sys/class/net/eth0/device/../numa_node")?;
    let pool = Pool::start_on(lab, &[donor], 400, |guest| guest.ipv4().into())?;
    let mib_on = |node: u8| -> Result<u64> {
        let maps = donor.run(&format!("cat /proc/{}/numa_maps", pool.memservers[0].pid()))?;
        let prefix = format!("N{node}=");
        let counts = maps.split_whitespace().filter_map(|it| it.strip_prefix(&prefix));
        Ok(counts.map(str::parse::<u64>).sum::<Result<u64, _>>()? * 4096 / MIB)
    };
    let before = [mib_on(0)?, mib_on(1)?];
    lab.borrower().run(&pool.command("create near --size 64M --copies 1"))?;
    ensure!(mib_on(0)? < before[0] + 8 && mib_on(1)? >= before[1] + 64);
    lab.borrower().run(&pool.command("create far --size 320M --copies 1"))?;
    ensure!(mib_on(0)? >= before[0] + 64);
    stop(pool)
}

fn a_donor_that_runs_out_of_regions_says_so_and_is_passed_over(lab: &Lab) -> Result<()> {
    let mut pool = Pool::start(lab, 64)?;
    // The RDMA cgroup controller fails a registration, as a full NIC would. The volume's protection
    // domain and scratch page count too.
    lab.donors()[0].run(&format!(
        "cd /sys/fs/cgroup; echo +rdma >cgroup.subtree_control; mkdir few
         echo siw0 hca_object=4 >few/rdma.max; echo {} >few/cgroup.procs",
        pool.memservers[0].pid()
    ))?;
    let refusal = lab.borrower().attempt(&pool.command("create db --size 32M"))?.stderr;
    ensure!(refusal.contains("max_mr") && refusal.contains("rdma.max"), "{refusal}");
    pool.memservers[0].wait_for_log("max_mr")?;
    wait_until_no_slab_is_held(lab, &pool)?;
    lab.donors()[0].run("echo siw0 hca_object=max >/sys/fs/cgroup/few/rdma.max")?;

    // The two donors have the same RAM to spare, but the first now offers only two slabs.
    let volume = pool.raw_device("--size 32M --copies 1")?;
    volume.write(0..64, 1)?;
    volume.verify(0..64, 1)?;
    let donors = volume.status()?.donors;
    ensure!(donors.iter().all(|it| it.name != "donor1" || it.held_bytes <= 4 * MIB), "{donors:?}");
    volume.detach()?;
    stop(pool)
}

fn iwarp_finds_ports_that_tcp_has_not_taken(lab: &Lab) -> Result<()> {
    let mut listeners = Vec::new();
    for guest in lab.donors().iter().chain([lab.borrower()]) {
        guest.run("echo 40000 40199 >/proc/sys/net/ipv4/ip_local_port_range")?;
        let mut listener = guest.spawn(
            r#"perl -MSocket -e 'for (40000..40139) { socket($s[$_], PF_INET, SOCK_STREAM, 0);
                bind($s[$_], sockaddr_in($_, INADDR_ANY)); listen($s[$_], 1) }
                $| = 1; print "listening\n"; sleep'"#,
        )?;
        listener.line_with("listening")?;
        listeners.push(listener);
    }
    let volume = Pool::start(lab, 16)?.raw_device("--size 16M --queues 2 --transport rdma")?;
    volume.wait_for(State::Healthy)?;
    expect_rdma(lab, &volume)
}

fn stop(mut pool: Pool) -> Result<()> {
    pool.memservers.iter_mut().try_for_each(|memserver| {
        memserver.signal(Signal::KILL)?;
        memserver.wait(PATIENCE).map(drop)
    })
}
