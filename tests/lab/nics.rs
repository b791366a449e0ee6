//! RDMA is used again after it has failed, on the network or in a NIC.

use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use swapmeet_host::harden;
use swapmeet_lab::{
    Fabric, Lab, PAGE, PATIENCE, Plan, Pool, Served, Signal, State, text_of, wait_until,
};
use swapmeet_protocol::{Caller, Key, Route, Version, VolumeId};
use swapmeet_tests::{check, in_lab};
use swapmeet_transport::{Buffers, Dialer, Direction, Gate, Slab, Transfer, Transport};
use tokio::net::TcpListener;
use tokio::task::{LocalSet, spawn_local};

use crate::observe::{Pages, expect_no_failed_request, pages_held};

/// A script that blocks RDMA but not TCP, by dropping incoming UDP, which carries RoCE. A routing
/// rule would not stop Soft-RoCE.
const DROP_UDP: &str = "modprobe -a sch_ingress cls_u32 act_gact; tc qdisc add dev eth0 clsact
    tc filter add dev eth0 ingress protocol ip u32 match ip protocol 17 0xff action drop";

#[test]
#[ignore = "it is lengthy"]
fn rdma_is_used_again_once_it_works() -> Result<()> {
    // These checks drop UDP and add Soft-RoCE devices, so they need that fabric.
    in_lab(Plan { fabric: Some(Fabric::SoftRoce), ..Plan::with_donors(2) }, |lab| {
        check!(lab =>
            connections_return_from_tcp_under_load_and_the_log_says_so,
            a_donor_opens_only_the_nic_that_it_uses,
            a_donor_offers_rdma_again_when_its_keys_allow,
        );
        Ok(())
    })
}

fn connections_return_from_tcp_under_load_and_the_log_says_so(lab: &Lab) -> Result<()> {
    let (borrower, pool) = (lab.borrower(), Pool::start(lab, 16)?);
    let mut volume = pool.raw_device("--size 16M --queues 1")?;
    volume.write(0..256, 1)?;
    borrower.run(DROP_UDP)?;
    wait_until_all_use(&volume, "tcp")?;

    // Each round overwrites the last, so a write that lands late is found.
    let mut load = borrower.spawn(&format!(
        "sh -ec 'version=1; until [ -e /run/go ]; do version=$((version + 1))
             lab-guest write {0} 0..64 $version; lab-guest verify {0} 0..64 $version
         done >/dev/null; echo $version'",
        volume.device
    ))?;
    // An attempt to return to RDMA fails during this time, and must not disturb the TCP
    // connections.
    thread::sleep(Duration::from_secs(12));
    borrower.run("tc qdisc delete dev eth0 clsact")?;
    wait_until_all_use(&volume, "rdma")?;
    borrower.run("touch /run/go")?;
    let version = load.succeed()?.trim().parse()?;
    let expected = Vec::from_iter((0..256).map(|page| (page, if page < 64 { version } else { 1 })));
    for donor in 0..2 {
        let mut held = pages_held(lab, &pool, donor)?;
        held.dedup();
        ensure!(held == expected, "donor {donor} has {held:?}");
    }
    assert_eq!(volume.status()?.queue_allocations, 0);
    expect_no_failed_request(borrower)?;

    volume.daemon.signal(Signal::TERM)?;
    let log = volume.daemon.wait(PATIENCE)?.stderr;
    println!("{log}");
    for donor in ["donor1", "donor2"] {
        let fell_back = format!("fell back to TCP for donor {donor}: the RDMA connection failed");
        assert_eq!(log.matches(&fell_back).count(), 1);
        assert_eq!(log.matches(&format!("donor {donor} is reached by RDMA now")).count(), 1);
        // Two connections broke when RDMA failed: the front end's queue's and the repair queue's.
        assert_eq!(log.matches(&format!("lost its connection to donor {donor}")).count(), 2);
    }
    assert!(!log.contains("wants its memory back"));
    Ok(())
}

fn wait_until_all_use(volume: &Served, transport: &str) -> Result<()> {
    wait_until(&format!("the volume is healthy over {transport}"), || {
        thread::sleep(Duration::from_secs(1));
        let status = volume.status()?;
        Ok(status.state == State::Healthy
            && status.donors.iter().all(|it| it.transport == transport))
    })
}

/// A NIC that is never opened cannot hold up or hide the others, however broken it is.
fn a_donor_opens_only_the_nic_that_it_uses(lab: &Lab) -> Result<()> {
    let guest = &lab.donors()[0];
    guest.run(
        "ip link add other type dummy; rdma link add rxe1 type rxe netdev other
         swapmeet keygen /run/key",
    )?;
    let address = format!("{}:7470", guest.ipv4());
    let mut memserver = guest.spawn(&format!(
        "memserver --lend 16M --listen {address} --key-file /run/key --transport rdma"
    ))?;
    memserver.line_with(&address)?;
    let files = guest.run(&format!("ls -l /proc/{}/fd", memserver.pid()))?;
    ensure!(files.contains("uverbs0") && !files.contains("uverbs1"), "{files}");
    Ok(())
}

fn a_donor_offers_rdma_again_when_its_keys_allow(lab: &Lab) -> Result<()> {
    let output = lab.donors()[1].run(&format!(
        "'{}' --ignored --exact nics::gate_conformance_in_a_guest 2>&1 || true",
        std::env::current_exe()?.display()
    ))?;
    ensure!(output.contains("1 passed"), "{output}");
    Ok(())
}

/// One volume on a donor, and a borrower on the same host.
struct Ends {
    gate: Rc<Gate>,
    route: Route,
}

/// A gate offers RDMA when a device appears, after a bond's failover, and after a NIC is replaced.
///
/// A NIC's reset ends in a new RDMA device, but a Soft-RoCE device cannot be removed while it is
/// open. So the test moves the address to another device instead.
#[test]
#[ignore = "it changes its host's network: the scenario above runs it in a guest"]
fn gate_conformance_in_a_guest() -> Result<()> {
    ensure!(std::path::Path::new("/run/kernel").exists(), "this is no guest of the lab");
    LocalSet::new().block_on(&harden::runtime()?, async {
        shell(
            "modprobe bonding max_bonds=0; ip link add bond type bond mode active-backup
             for link in one two new; do ip link add $link type dummy; done
             ip link set one master bond; ip link set two master bond
             ip link set bond up; ip link set new up; ip address add 198.51.100.1/24 dev bond",
        )?;
        let ends = Ends::new([198, 51, 100, 1].into()).await?;
        let from_before = ends.lend(1).await?;
        shell("rdma link add rxe1 type rxe netdev bond")?;
        let slab = ends.lend(2).await?;
        assert_eq!(ends.read(&from_before).await?, ("tcp", 1));
        drop(from_before);
        assert_eq!(ends.read(&slab).await?, ("rdma", 2), "once a device has come");

        shell("ip link set bond type bond active_slave two")?;
        tokio::time::sleep(Duration::from_secs(2)).await;
        assert_eq!(ends.read(&slab).await?, ("rdma", 2), "after a bond's failover");

        shell(
            "rdma link add rxe2 type rxe netdev new; ip address delete 198.51.100.1/24 dev bond
             ip address add 198.51.100.1/24 dev new; sleep 1",
        )?;
        let on_new_device = ends.lend(3).await?;
        assert_eq!(ends.read(&slab).await?, ("tcp", 2), "while a slab has the old device's key");
        drop(slab);
        assert_eq!(ends.read(&on_new_device).await?, ("rdma", 3), "on the new device");
        Ok(())
    })
}

impl Ends {
    async fn new(address: IpAddr) -> Result<Self> {
        let listener = TcpListener::bind((address, 0)).await?;
        let route = Route {
            local: SocketAddr::new(address, 0),
            remote: listener.local_addr()?,
            version: Version::NEWEST,
        };
        let gate = Rc::new(Gate::open(route.remote, Transport::Auto)?);
        let entered = gate.clone();
        spawn_local(async move {
            while let Ok((stream, _)) = listener.accept().await {
                if let Ok(Caller::Data(stream, pass)) =
                    Caller::accept(stream, &Key::NONE.into()).await
                {
                    let served = stream.into_std().and_then(|it| entered.enter(pass.token, it));
                    served.expect("a thread starts");
                }
            }
        });
        Ok(Self { gate, route })
    }

    /// A slab of one page, full of `byte`.
    async fn lend(&self, byte: u8) -> Result<Slab> {
        let slab = self.gate.registrar().lend(PAGE)?;
        self.transfer(&slab, Direction::Write, byte).await?;
        Ok(slab)
    }

    async fn read(&self, slab: &Slab) -> Result<(&'static str, u8)> {
        self.transfer(slab, Direction::Read, 0).await
    }

    /// Moves a page on a new connection. Returns its transport, and the page's first byte.
    async fn transfer(
        &self,
        slab: &Slab,
        direction: Direction,
        byte: u8,
    ) -> Result<(&'static str, u8)> {
        let mut buffers = Buffers::new(1, PAGE)?;
        buffers.get_mut(0).fill(byte);
        let dialer = Dialer::new(VolumeId::random(), buffers.memory(), Transport::Auto, None);
        let mut dialed = dialer.dial(self.route, async || Ok(self.gate.admit(0))).await?;
        println!("{direction:?}, by TCP because: {:?}", dialed.fallback_reason);
        let (local, remote, mut is_done) = (buffers.lend(0, 0..PAGE), slab.region(), false);
        dialed.connection.start(Transfer { tag: 0, direction, local, remote });
        while !is_done {
            dialed.connection.flush(Instant::now())?;
            tokio::time::sleep(Duration::from_millis(1)).await;
            dialed.connection.poll(Instant::now(), &mut |_| is_done = true)?;
        }
        Ok((if dialed.fallback_reason.is_some() { "tcp" } else { "rdma" }, buffers.get_mut(0)[0]))
    }
}

fn shell(script: &str) -> Result<()> {
    text_of(Command::new("sh").args(["-ec", script])).context(script.to_owned()).map(drop)
}
