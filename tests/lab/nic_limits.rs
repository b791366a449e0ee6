//! Donors and borrowers live within what their NICs allow: objects, ports and NUMA nodes.

use anyhow::{Result, ensure};
use swapmeet_lab::{Fabric, Lab, MIB, PATIENCE, Plan, Pool, Signal, State, wait_until};
use swapmeet_tests::{check, in_lab};

use crate::observe::{Pages, expect_rdma, wait_until_no_slab_is_held};
use crate::packed_probes::kill_the_worker;

#[test]
#[ignore = "it is lengthy"]
fn a_donor_lives_within_what_its_nic_allows() -> Result<()> {
    let plan = Plan { fabric: Some(Fabric::Iwarp), donor_nodes: 2, ..Plan::with_donors(2) };
    in_lab(plan, |lab| {
        check!(lab =>
            slabs_fill_the_nics_node_first_and_then_the_other,
            a_donor_that_runs_out_of_regions_says_so_and_is_passed_over,
            a_borrower_names_the_limit_that_keeps_it_from_connecting,
            a_firewall_that_drops_iwarp_does_not_block_the_daemon,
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

fn a_borrower_names_the_limit_that_keeps_it_from_connecting(lab: &Lab) -> Result<()> {
    let (pool, borrower) = (Pool::start(lab, 16)?, lab.borrower());
    borrower.run("cd /sys/fs/cgroup; echo +rdma >cgroup.subtree_control; mkdir few")?;
    let scratch = pool.command("scratch few --size 16M --copies 1 --queues 1 --transport rdma");
    // The objects that a first connection needs, in order. librdmacm makes the first for itself.
    let needs = ["max_pd", "max_pd", "max_mr", "max_cq", "max_qp"];
    for (objects, limit) in needs.into_iter().enumerate() {
        let attempt = borrower.attempt(&format!(
            "echo siw0 hca_object={objects} >/sys/fs/cgroup/few/rdma.max
             echo $$ >/sys/fs/cgroup/few/cgroup.procs; {scratch}"
        ))?;
        ensure!(attempt.stderr.contains(limit), "with room for {objects}: {}", attempt.stderr);
        wait_until_no_slab_is_held(lab, &pool)?;
    }
    stop(pool)
}

/// Software iWARP's call to connect blocks for as long as TCP repeats its SYN: two minutes.
fn a_firewall_that_drops_iwarp_does_not_block_the_daemon(lab: &Lab) -> Result<()> {
    let (pool, borrower) = (Pool::start(lab, 16)?, lab.borrower());
    let mut volume = pool.raw_device("--size 16M --queues 1")?;
    volume.write(0..64, 1)?;
    let firewall = |verb| {
        let rule = format!("ip rule {verb} ipproto tcp sport 32768-60999 blackhole");
        lab.donors().iter().try_for_each(|donor| donor.run(&rule).map(drop))
    };
    firewall("add")?;
    // The new worker starts on TCP, and then tries iWARP.
    kill_the_worker(&volume)?;
    let is_dialing = || Ok(!borrower.run("ss -Ht state syn-sent")?.is_empty());
    wait_until("a dial is blocked", is_dialing)?;
    let status = volume.status()?;
    ensure!(status.donors.iter().all(|it| it.transport == "tcp"), "{status:?}");
    borrower.run("ss --kill -t state established")?;
    volume.daemon.wait_for_log("lost its connection")?;
    volume.verify(0..64, 1)?;
    ensure!(is_dialing()?, "the daemon went on only once the dial had ended");

    let explains = || Ok(borrower.run("swapmeet status")?.contains("because of a firewall"));
    wait_until("status names the cause", explains)?;
    firewall("del")?;
    wait_until("RDMA is used again", || Ok(expect_rdma(lab, &volume).is_ok()))?;
    volume.verify(0..64, 1)?;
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
    let mut volume = Pool::start(lab, 16)?.raw_device("--size 16M --queues 2 --transport rdma")?;
    volume.daemon.wait_for_log("swap over iWARP can stall")?;
    volume.wait_for(State::Healthy)?;
    expect_rdma(lab, &volume)
}

fn stop(mut pool: Pool) -> Result<()> {
    pool.memservers.iter_mut().try_for_each(|memserver| {
        memserver.signal(Signal::KILL)?;
        memserver.wait(PATIENCE).map(drop)
    })
}
