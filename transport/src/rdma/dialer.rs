//! Makes a queue's RDMA connections.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::Mutex;
use swapmeet_host::harden;
use swapmeet_protocol::{RdmaPort, Route, Token};
use tokio::runtime::Handle;

use super::connection::RdmaConnection;
use super::sys::{
    Access, CompletionQueue, Device, Event, Events, Id, MemoryRegion, ProtectionDomain, QueuePair,
    is_iwarp_at, let_siw_reach_into_reserve,
};
use super::{PORT_ATTEMPTS, RdmaError, check_address, dial_thread};
use crate::{Connection, Memory};

const STEP_DEADLINE: Duration = Duration::from_secs(5);
/// How long all the steps of an iWARP dial may take, since a step that blocks misses no deadline
/// of its own.
const IWARP_DEADLINE: Duration = Duration::from_secs(10);

/// Makes RDMA connections between one queue's buffers and donors.
pub(crate) struct Dialer {
    memory: Memory,
    traffic_class: Option<u8>,
    /// The buffers' registration with the device at each local address. Registering needs kernel
    /// memory, which may be short when a connection breaks, so reconnecting reuses the
    /// registration.
    registrations: Mutex<HashMap<SocketAddr, Arc<MemoryRegion>>>,
}

/// Reports that the donor or the device has ended a connection, sooner than its transfers would.
pub(crate) struct Hangup(Events);

impl Dialer {
    pub(crate) fn new(memory: Memory, traffic_class: Option<u8>) -> Self {
        Self { memory, traffic_class, registrations: Mutex::default() }
    }

    /// Checks that this host can do RDMA from `local`.
    pub(crate) fn check(&self, mut local: SocketAddr) -> Result<(), RdmaError> {
        local.set_port(0);
        // A dial's thread may hold the lock while it waits for memory.
        let is_registered = self.registrations.try_lock().is_some_and(|it| it.contains_key(&local));
        if is_registered { Ok(()) } else { check_address(local) }
    }

    pub(crate) async fn dial(
        self: &Arc<Self>,
        route: Route,
        token: Token,
        port: RdmaPort,
    ) -> Result<(Box<dyn Connection>, Hangup), RdmaError> {
        let (dialer, caller) = (self.clone(), Handle::current());
        let dial = async move { dialer.dial_from_a_free_port(route, token, port, &caller).await };
        match is_iwarp_at(route.local)? {
            true => dial_thread::run(route.remote.ip(), IWARP_DEADLINE, dial).await,
            false => dial.await,
        }
    }

    /// The `caller`'s runtime watches the descriptors, which outlive any thread of the dial's.
    async fn dial_from_a_free_port(
        &self,
        route: Route,
        token: Token,
        port: RdmaPort,
        caller: &Handle,
    ) -> Result<(Box<dyn Connection>, Hangup), RdmaError> {
        for _ in 1..PORT_ATTEMPTS {
            match self.dial_from_any_port(route, token, port, caller).await {
                // The request never left this host, so the token is still unused.
                Err(error) if error.is_port_taken() => {}
                dialed => return dialed,
            }
        }
        self.dial_from_any_port(route, token, port, caller).await
    }

    async fn dial_from_any_port(
        &self,
        Route { mut local, remote: mut donor, .. }: Route,
        token: Token,
        RdmaPort { port, read_depth, scratch }: RdmaPort,
        caller: &Handle,
    ) -> Result<(Box<dyn Connection>, Hangup), RdmaError> {
        local.set_port(0);
        donor.set_port(port);
        let events = within(caller, Events::new)?;
        let mut id = events.create_id()?;
        id.resolve_address(local, donor, STEP_DEADLINE)?;
        advance(&events).await?;
        id.resolve_route(self.traffic_class, STEP_DEADLINE)?;
        advance(&events).await?;

        let registration = within(caller, || self.register(local, &id))?;
        let limits = &registration.domain.device.limits;
        let depth = RdmaConnection::depth_wanted(&self.memory).min(limits.work_requests).max(2);
        let completions = CompletionQueue::new(registration.domain.clone(), depth)?;
        let mut queue_pair = QueuePair::new(id, completions, depth)?;
        queue_pair.connect(token, reads_in_flight(limits.reads_sent, read_depth))?;
        advance(&events).await?;

        let memory = self.memory.clone();
        let mut connection = RdmaConnection::new(queue_pair, depth, memory, registration, scratch);
        connection.probe().await.map_err(RdmaError::Probe)?;
        Ok((Box::new(connection), Hangup(events)))
    }

    fn register(&self, local: SocketAddr, id: &Id) -> Result<Arc<MemoryRegion>, RdmaError> {
        let mut registrations = self.registrations.lock();
        // A device that was reset comes back as a new device, which needs a new registration.
        if let Some(registration) = registrations.get(&local)
            && registration.domain.device.has(id)
        {
            return Ok(registration.clone());
        }
        let domain = ProtectionDomain::new(Device::at(local)?)?;
        // A daemon that may use the kernel's reserve runs in real time. A mere command does not.
        if domain.device.limits.is_siw && harden::is_real_time() {
            static RAISED: Once = Once::new();
            RAISED.call_once(let_siw_reach_into_reserve);
        }
        let registration = Arc::new(domain.register(self.memory.mapping.clone(), Access::Local)?);
        registrations.insert(local, registration.clone());
        Ok(registration)
    }
}

/// Runs `work` so that the descriptors and tasks that it makes belong to `runtime`.
fn within<T>(runtime: &Handle, work: impl FnOnce() -> T) -> T {
    let _entered = runtime.enter();
    work()
}

/// How many READs to keep in flight, given what this device sends and the donor's serves. It is a
/// power of two, because mlx5 rounds any other up, and would then overrun another make of NIC.
fn reads_in_flight(sent: u8, served: u8) -> u8 {
    1 << sent.min(served).max(1).ilog2()
}

/// Waits for the connection manager to finish the current step of connecting.
async fn advance(events: &Events) -> Result<(), RdmaError> {
    let event = tokio::time::timeout(STEP_DEADLINE, events.next()).await;
    match event.map_err(|_| RdmaError::Unreachable("no answer"))?? {
        Event::Advanced => Ok(()),
        Event::Ended { cause, .. } => Err(RdmaError::Unreachable(cause)),
        Event::Request { .. } => Err(RdmaError::Unreachable("a request in place of an answer")),
    }
}

impl Hangup {
    /// Waits until the connection has ended. Once a connection is established, any event from the
    /// connection manager means that the connection has ended.
    pub(crate) async fn wait(&self) {
        let _ = self.0.next().await;
    }
}

#[cfg(test)]
#[test]
fn reads_in_flight_are_a_power_of_two_that_both_devices_allow() {
    let depths = [(128, 128), (16, 126), (128, 126), (16, 12), (16, 0)];
    assert_eq!(depths.map(|(sent, served)| reads_in_flight(sent, served)), [128, 16, 64, 8, 1]);
}
