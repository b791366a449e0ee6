//! Bad input on any of the product's sockets is refused in bounded memory, while other clients are
//! still served.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream, UdpSocket};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use socket2::Socket;
use swapmeet_lab::local::{Daemon, LocalPool, Nbd};
use swapmeet_lab::{MIB, State, wait_until};
use swapmeet_protocol::limits::{HANDSHAKE_DEADLINE, MAX_PENDING_HANDSHAKES};
use swapmeet_protocol::{Channel, ChannelError, Pass, Reply, Token, Version, VolumeId};

use crate::{PAGES, pool};

/// A connection that closes within this time was refused, and did not merely reach the handshake's
/// deadline.
const AT_ONCE: Duration = HANDSHAKE_DEADLINE.saturating_sub(Duration::from_secs(1));
const MAX_GROWTH_BYTES: u64 = 16 * MIB;

struct Fixture {
    pool: LocalPool,
    borrower: Daemon,
    /// The peak memory use of the first donor and of the borrower, in bytes, before the bad input.
    peaks: [u64; 2],
}

#[test]
fn the_donors_tcp_port_refuses_garbage_and_messages_that_are_cut_off_or_oversized() -> Result<()> {
    let (fixture, mut rng) = (Fixture::new()?, Rng::with_seed(1));
    let pass = Pass { version: Version::FIRST, volume: VolumeId::random(), token: Token::random() }
        .to_bytes();
    let opening = [&b"swapmeet\0\x01\0\x30"[..], &noise(&mut rng, 48)].concat();
    for bad in [
        &noise(&mut rng, 1 << 20)[..],
        b"swapmeet\0\x01\xff\xff",
        b"swapmeet\0\x63",
        &opening,
        &pass,
    ] {
        expect_refusal(&fixture.tcp(bad)?, AT_ONCE);
    }
    for whole in [opening, pass] {
        for bytes in 0..whole.len() {
            let socket = fixture.tcp(&whole[..bytes])?;
            socket.shutdown(Shutdown::Write)?;
            expect_refusal(&socket, AT_ONCE);
        }
    }
    fixture.is_unharmed()
}

#[tokio::test]
async fn a_holder_of_the_key_is_hung_up_on_for_a_message_that_makes_no_sense() -> Result<()> {
    let fixture = Fixture::new()?;
    let key = std::fs::read_to_string(fixture.pool.path("key"))?.parse()?;
    // An unknown request, and a list of members that claims to have billions.
    for bad in [[0x7f_u8; 6], [1, 0xff, 0xff, 0xff, 0xff, 0x0f]] {
        let stream = tokio::net::TcpStream::connect(&fixture.pool.donors[0].line).await?;
        let mut channel = Channel::connect(stream, &key).await?;
        channel.send(&bad).await?;
        assert!(matches!(channel.receive::<Reply>().await, Err(ChannelError::Closed)));
    }
    fixture.is_unharmed()
}

#[test]
fn the_donors_udp_port_ignores_garbage() -> Result<()> {
    let (fixture, mut rng) = (Fixture::new()?, Rng::with_seed(2));
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    for _ in 0..20_000 {
        let bytes = rng.usize(..60_000) >> rng.u8(..12);
        let datagram = [&b"\0\x01"[..rng.usize(..=2)], &noise(&mut rng, bytes)].concat();
        socket.send_to(&datagram, &fixture.pool.donors[0].line)?;
    }
    fixture.is_unharmed()?;
    socket.set_nonblocking(true)?;
    assert!(socket.recv(&mut [0]).is_err(), "garbage was answered");
    Ok(())
}

#[test]
fn the_nbd_socket_refuses_garbage_and_messages_that_are_cut_off_or_oversized() -> Result<()> {
    let (fixture, mut rng) = (Fixture::new()?, Rng::with_seed(3));
    for bad in [&noise(&mut rng, 1 << 20)[..], b"\0\0\0\x03IHAVEOPT\0\0\0\x07\xff\xff\xff\xff"] {
        expect_refusal(&fixture.unix(bad)?, AT_ONCE);
    }
    let write = [Nbd::header(1, 0, 4096), noise(&mut rng, 4095)].concat();
    for (bad, is_cut_off) in [
        (&noise(&mut rng, 28)[..], false),
        (&Nbd::header(1, 0, u32::MAX), false),
        (&write[..20], true),
        (&write, true),
    ] {
        let socket = send(fixture.pool.connect("db")?.0.into(), bad);
        if is_cut_off {
            socket.shutdown(Shutdown::Write)?;
        }
        expect_refusal(&socket, AT_ONCE);
    }
    fixture.is_unharmed()
}

#[test]
fn idle_connections_crowd_out_nobody_and_are_closed() -> Result<()> {
    let fixture = Fixture::new()?;
    let open = |_| Ok([fixture.tcp(b"swap")?, fixture.unix(b"\0\0")?]);
    let idle = (0..4 * MAX_PENDING_HANDSHAKES).map(open).collect::<Result<Vec<_>>>()?;
    idle[0].iter().for_each(|oldest| expect_refusal(oldest, AT_ONCE));
    fixture.is_unharmed()?;
    idle.iter().flatten().for_each(|socket| expect_refusal(socket, 4 * HANDSHAKE_DEADLINE));
    Ok(())
}

#[test]
fn nbd_clients_that_stall_hold_up_nobody_and_are_limited_in_number() -> Result<()> {
    let fixture = Fixture::new()?;
    let reads = Nbd::header(0, 0, 16 << 20).repeat(1000);
    let half_a_write = [Nbd::header(1, 0, 16 << 20), vec![0; 1000]].concat();
    let stall = |bytes: &Vec<u8>| Ok(send(fixture.pool.connect("db")?.0.into(), bytes));
    let stalled =
        [reads, half_a_write].iter().cycle().take(8).map(stall).collect::<Result<Vec<_>>>()?;
    fixture.is_unharmed()?;

    let others: Vec<_> = (0..100).filter_map(|_| fixture.pool.connect("db").ok()).collect();
    assert!((60..=64).contains(&(stalled.len() + others.len())), "{} more", others.len());
    Ok(())
}

impl Fixture {
    fn new() -> Result<Self> {
        let pool = pool(&[32; 2])?;
        pool.run("create db --size 16M")?;
        let borrower = pool.attach("db", "--queues 1")?;
        pool.connect("db")?.write(PAGES, 1)?;
        let peaks = [pool.donors[0].memory("VmHWM")?, borrower.memory("VmHWM")?];
        Ok(Self { pool, borrower, peaks })
    }

    fn tcp(&self, bytes: &[u8]) -> Result<Socket> {
        Ok(send(TcpStream::connect(&self.pool.donors[0].line)?.into(), bytes))
    }

    fn unix(&self, bytes: &[u8]) -> Result<Socket> {
        Ok(send(UnixStream::connect(self.pool.path("db.nbd"))?.into(), bytes))
    }

    fn is_unharmed(&self) -> Result<()> {
        self.pool.connect("db")?.verify(PAGES, 1)?;
        assert_eq!(self.pool.status("db")?.state, State::Healthy);
        wait_until("both donors answer", || Ok(self.pool.survey()?.up() == "ab"))?;
        for (daemon, peak) in [&self.pool.donors[0], &self.borrower].into_iter().zip(self.peaks) {
            assert!(daemon.memory("VmHWM")? < peak + MAX_GROWTH_BYTES);
        }
        Ok(())
    }
}

fn noise(rng: &mut Rng, bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    rng.fill(&mut noise);
    noise
}

fn send(mut socket: Socket, bytes: &[u8]) -> Socket {
    let _refused_half_way = socket.write_all(bytes);
    socket
}

#[track_caller]
fn expect_refusal(mut socket: &Socket, deadline: Duration) {
    socket.set_read_timeout(Some(deadline)).expect("the socket is open");
    if let Err(error) = socket.read_to_end(&mut Vec::new()) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "the connection was kept");
    }
}
