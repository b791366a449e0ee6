//! The contract of a data connection, as one suite that every transport must pass.
//!
//! Both ends are in this process, and use only the transport crate's public face.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use swapmeet_host::Transport;
use swapmeet_lab::{PAGE, PATIENCE};
use swapmeet_protocol::limits::MAX_TRANSFER_BYTES;
use swapmeet_protocol::{Caller, Key, Region, Route, Ticket, VolumeId};
use swapmeet_transport::Direction::{Read, Write};
use swapmeet_transport::{
    Buffers, Connection, DialError, Dialer, Direction, Fault, Gate, Slab, Tag, Transfer,
};
use tokio::net::TcpListener;
use tokio::task::{JoinSet, LocalSet};
use tokio::time::sleep;

const TAGS: Tag = 32;
const SLAB_BYTES: usize = TAGS as usize * MAX_TRANSFER_BYTES;

/// One volume with one slab, and a borrower's queue.
struct Rig {
    gate: Rc<Gate>,
    slab: Slab,
    route: Route,
    dialer: Dialer,
    buffers: Buffers,
    _doorman: JoinSet<()>,
}

/// Runs the suite between two ends at `address`. It panics where the contract is broken.
pub fn run(address: IpAddr, transport: Transport) {
    let rig = async || Rig::new(address, transport).await;
    let suite = async {
        a_full_queue_of_writes_is_seen_at_once_by_another_connection(rig().await).await;
        nothing_outside_the_holders_slabs_can_be_reached(rig().await, rig().await).await;
        a_fenced_connection_changes_nothing(rig().await).await;
        a_ticket_admits_once_and_only_until_the_next(rig().await).await;
        an_idle_connection_notices_that_the_donor_has_gone(rig().await).await;
    };
    let runtime = swapmeet_host::harden::runtime(1).expect("a runtime starts");
    LocalSet::new().block_on(&runtime, suite);
}

async fn a_full_queue_of_writes_is_seen_at_once_by_another_connection(mut rig: Rig) {
    let (mut writer, mut reader) = (rig.connect(0).await, rig.connect(1).await);
    let bytes = |tag: Tag| (usize::from(tag) + 1) * PAGE;
    let fill = |tag: Tag| u8::try_from(tag).expect("a tag is small") + 1;
    let start = rig.slab.region();
    let place = |tag: Tag| start.offset(u64::from(tag) * MAX_TRANSFER_BYTES as u64);
    for tag in 0..TAGS {
        rig.buffers.get_mut(tag).fill(fill(tag));
        rig.start(&mut *writer, tag, Write, 0..bytes(tag), place(tag));
    }
    assert_eq!(finish(&mut *writer, TAGS).await, Ok(Vec::from_iter(0..TAGS)));
    for tag in 0..TAGS {
        rig.buffers.get_mut(tag).fill(0xee);
        rig.start(&mut *reader, tag, Read, 0..MAX_TRANSFER_BYTES, place(tag));
    }
    assert_eq!(finish(&mut *reader, TAGS).await, Ok(Vec::from_iter(0..TAGS)));
    for tag in 0..TAGS {
        let (written, fresh) = rig.buffers.get_mut(tag).split_at(bytes(tag));
        assert!(
            written.iter().all(|&byte| byte == fill(tag)) && fresh.iter().all(|&byte| byte == 0)
        );
    }
}

async fn nothing_outside_the_holders_slabs_can_be_reached(mut rig: Rig, mut other: Rig) {
    let registrar = rig.gate.registrar();
    let freed = registrar.lend(2 * PAGE).expect("there is memory").region();
    // Keys that the donor makes up are small numbers, so this one is not among the first volume's.
    let others = [(); 3].map(|()| other.gate.registrar().lend(2 * PAGE).expect("there is memory"));
    let own = rig.slab.region();
    let last_page = own.offset((SLAB_BYTES - PAGE) as u64);
    let before = own.offset((PAGE as u64).wrapping_neg());
    for outside in [last_page, before, freed, others[2].region()] {
        for direction in [Read, Write] {
            let mut connection = rig.connect(0).await;
            rig.buffers.get_mut(0).fill(1);
            rig.start(&mut *connection, 0, direction, 0..2 * PAGE, outside);
            assert!(finish(&mut *connection, 1).await.is_err(), "{direction:?} at {outside:?}");
            connection.halt();
            assert_eq!(rig.buffers.get_mut(0)[..2 * PAGE], [1; 2 * PAGE]);
        }
    }
    assert_eq!([rig.page(own).await, rig.page(last_page).await], [[0; PAGE]; 2]);
    assert_eq!(other.page(others[2].region()).await, [0; PAGE]);
}

async fn a_fenced_connection_changes_nothing(mut rig: Rig) {
    for fence in [|gate: &Gate| drop(gate.admit(0)), Gate::fence] {
        let mut old = rig.connect(0).await;
        rig.buffers.get_mut(0).fill(1);
        rig.start(&mut *old, 0, Write, 0..PAGE, rig.slab.region());
        fence(&rig.gate);
        assert!(finish(&mut *old, 1).await.is_err());
        // Its buffer is free once it has halted.
        let _remains = old.halt();
        assert_eq!(rig.page(rig.slab.region()).await, [0; PAGE]);
    }
}

async fn a_ticket_admits_once_and_only_until_the_next(rig: Rig) {
    let (voided, ticket) = (rig.gate.admit(0), rig.gate.admit(0));
    assert!(rig.redeem(&voided).await.is_err());
    let first = rig.redeem(&ticket).await;
    assert!(first.is_ok() && rig.redeem(&ticket).await.is_err());
}

async fn an_idle_connection_notices_that_the_donor_has_gone(rig: Rig) {
    let mut connection = rig.connect(0).await;
    rig.gate.fence();
    assert!(finish(&mut *connection, 1).await.is_err());
}

impl Rig {
    async fn new(address: IpAddr, transport: Transport) -> Self {
        let listener = TcpListener::bind((address, 0)).await.expect("the address is this host's");
        let remote = listener.local_addr().expect("it is bound");
        let gate = Rc::new(Gate::open(remote, transport).expect("the transport works here"));
        let mut doorman = JoinSet::new();
        doorman.spawn_local(let_in(listener, gate.clone()));
        let buffers = Buffers::new(TAGS, MAX_TRANSFER_BYTES).expect("there is memory");
        Self {
            slab: gate.registrar().lend(SLAB_BYTES).expect("there is memory"),
            gate,
            route: Route { local: SocketAddr::new(address, 0), remote },
            dialer: Dialer::new(VolumeId::random(), buffers.memory(), transport),
            buffers,
            _doorman: doorman,
        }
    }

    async fn connect(&self, queue: u16) -> Box<dyn Connection> {
        self.redeem(&self.gate.admit(queue)).await.expect("a fresh ticket admits")
    }

    async fn redeem(&self, ticket: &Ticket) -> Result<Box<dyn Connection>, DialError> {
        Ok(self.dialer.dial(self.route, async || Ok(ticket.clone())).await?.connection)
    }

    fn start(
        &self,
        connection: &mut dyn Connection,
        tag: Tag,
        direction: Direction,
        local: Range<usize>,
        remote: Region,
    ) {
        connection.start(Transfer { tag, direction, local: self.buffers.lend(tag, local), remote });
    }

    /// What a new connection reads at `place`.
    async fn page(&mut self, place: Region) -> [u8; PAGE] {
        let mut connection = self.connect(1).await;
        self.start(&mut *connection, 0, Read, 0..PAGE, place);
        assert_eq!(finish(&mut *connection, 1).await, Ok(vec![0]));
        *self.buffers.get_mut(0).first_chunk().expect("a buffer has a page")
    }
}

async fn let_in(listener: TcpListener, gate: Rc<Gate>) {
    while let Ok((stream, _)) = listener.accept().await {
        if let Ok(Caller::Data(stream, pass)) = Caller::accept(stream, &Key::NONE).await {
            let entered = stream.into_std().and_then(|stream| gate.enter(pass.token, stream));
            entered.expect("a thread starts");
        }
    }
}

/// Drives `connection` until so many transfers are done, and returns their tags.
async fn finish(connection: &mut dyn Connection, transfers: Tag) -> Result<Vec<Tag>, Fault> {
    let (mut done, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    while done.len() < transfers.into() {
        assert!(Instant::now() < deadline, "a connection neither finished nor failed");
        connection.flush(Instant::now())?;
        sleep(Duration::from_millis(1)).await;
        connection.poll(Instant::now(), &mut |tag| done.push(tag))?;
    }
    Ok(done)
}
