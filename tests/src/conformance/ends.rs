//! The donor's and the borrower's end of each transport, behind one trait for the suite to use.

use std::any::Any;
use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use swapmeet_protocol::{Caller, Key, RemoteAddr, Route, Ticket, Version, VolumeId};
use swapmeet_transport::{Connection, Dialer, Gate, Memory, Transport};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::sim::wire;

/// One volume's gate on a donor, and a borrower's way to it.
pub(super) trait Ends {
    /// Lends a slab, and returns its owner and its address. Dropping the owner frees the slab.
    fn lend(&self, bytes: usize) -> (Box<dyn Any>, RemoteAddr);
    fn admit(&self, queue: u16) -> Ticket;
    fn fence(&self);
    async fn redeem(&self, ticket: &Ticket) -> Option<Box<dyn Connection>>;
}

pub(super) struct Real {
    gate: Rc<Gate>,
    route: Route,
    dialer: Dialer,
    _accept_task: JoinSet<()>,
}

#[derive(Default)]
pub(super) struct Simulated {
    gate: wire::Gate,
    delivery_tasks: RefCell<JoinSet<()>>,
}

impl Real {
    pub(super) async fn new(address: IpAddr, transport: Transport, memory: Memory) -> Self {
        let listener = TcpListener::bind((address, 0)).await.expect("the address is this host's");
        let remote = listener.local_addr().expect("it is bound");
        let gate = Rc::new(Gate::open(remote, transport).expect("the transport works here"));
        let mut accept_task = JoinSet::new();
        accept_task.spawn_local(accept_connections(listener, gate.clone()));
        let route = Route { local: SocketAddr::new(address, 0), remote, version: Version::NEWEST };
        Self {
            gate,
            route,
            dialer: Dialer::new(VolumeId::random(), memory, transport, None),
            _accept_task: accept_task,
        }
    }
}

async fn accept_connections(listener: TcpListener, gate: Rc<Gate>) {
    while let Ok((stream, _)) = listener.accept().await {
        if let Ok(Caller::Data(stream, pass)) = Caller::accept(stream, &Key::NONE.into()).await {
            let entered = stream.into_std().and_then(|stream| gate.enter(pass.token, stream));
            entered.expect("a thread starts");
        }
    }
}

impl Ends for Real {
    fn lend(&self, bytes: usize) -> (Box<dyn Any>, RemoteAddr) {
        let slab = self.gate.registrar().lend(bytes).expect("there is memory");
        let region = slab.region();
        (Box::new(slab), region)
    }

    fn admit(&self, queue: u16) -> Ticket {
        self.gate.admit(queue)
    }

    fn fence(&self) {
        self.gate.fence();
    }

    async fn redeem(&self, ticket: &Ticket) -> Option<Box<dyn Connection>> {
        Some(self.dialer.dial(self.route, async || Ok(ticket.clone())).await.ok()?.connection)
    }
}

impl Ends for Simulated {
    fn lend(&self, bytes: usize) -> (Box<dyn Any>, RemoteAddr) {
        let (slab, region) = self.gate.lend(bytes as u64);
        (Box::new(slab), region)
    }

    fn admit(&self, queue: u16) -> Ticket {
        self.gate.admit(queue)
    }

    fn fence(&self) {
        self.gate.fence();
    }

    async fn redeem(&self, ticket: &Ticket) -> Option<Box<dyn Connection>> {
        let (connection, wire) = self.gate.redeem(ticket.token, None, Instant::now())?;
        self.delivery_tasks.borrow_mut().spawn_local(async move {
            loop {
                wire.deliver_request();
                wire.deliver_answers();
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        });
        Some(connection)
    }
}
