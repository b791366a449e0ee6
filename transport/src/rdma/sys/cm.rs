//! The connection manager: ids, and the channels that their events arrive on.

use std::ffi::{CStr, c_int};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;
use std::{io, slice};

use socket2::SockAddr;
use swapmeet_protocol::Token;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::ffi::{self, rdma_cm_event_type as kind};
use super::{RdmaError, check_library, created, set_nonblocking, succeeded};

const RDMA_OPTION_ID: c_int = 0;
const RDMA_OPTION_ID_TOS: c_int = 0;
const RDMA_OPTION_ID_ACK_TIMEOUT: c_int = 3;

/// Sets how long the device waits for an acknowledgement: 4.096 µs × 2¹⁷, about half a second. A
/// much shorter timeout gives false alarms on a busy host.
const ACK_TIMEOUT_EXPONENT: u8 = 17;
/// How often the device resends a packet. This is the highest count that is finite everywhere:
/// Soft-RoCE takes 7 to mean for ever.
const RETRIES: u8 = 6;

/// A connection manager channel that tokio watches. It delivers the events of the ids made from it.
pub(in crate::rdma) struct Events(AsyncFd<Arc<Channel>>);

/// An event from the connection manager.
pub(in crate::rdma) enum Event {
    /// The address or the route is resolved, or the connection is established.
    Advanced,
    /// A peer wants to connect. The token comes from the request's private data.
    Request { id: Id, token: Option<Token>, read_depth: u8 },
    /// The id's connection could not be made, or is over.
    Ended { id: IdKey, cause: &'static str },
}

/// A connection manager id, which is RDMA's counterpart of a socket.
pub(in crate::rdma) struct Id {
    raw: NonNull<ffi::rdma_cm_id>,
    _channel: Arc<Channel>,
}

/// Identifies an [`Id`] by its address, which is unique only while the id exists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::rdma) struct IdKey(usize);

struct Channel(NonNull<ffi::rdma_event_channel>);

// SAFETY: librdmacm lets any thread use or destroy an event channel.
unsafe impl Send for Channel {}
// SAFETY: librdmacm locks the state that concurrent calls on a channel share.
unsafe impl Sync for Channel {}
// SAFETY: librdmacm lets any thread use or destroy an id.
unsafe impl Send for Id {}
// SAFETY: the methods that take `&self` only read fields that are fixed once the id is bound.
unsafe impl Sync for Id {}

impl Events {
    pub(in crate::rdma) fn new() -> Result<Self, RdmaError> {
        let channel = Channel::open()?;
        set_nonblocking(channel.as_fd())?;
        // SAFETY: the channel keeps one descriptor open for all its life.
        let watched =
            unsafe { AsyncFd::register_with_interest(channel.into(), Interest::READABLE) };
        watched.map(Self).map_err(|it| RdmaError::Call("watch the connection manager", it.into()))
    }

    pub(in crate::rdma) fn create_id(&self) -> Result<Id, RdmaError> {
        let channel = self.0.get_ref().clone();
        let (mut raw, space) = (ptr::null_mut(), ffi::rdma_port_space::RDMA_PS_TCP);
        // SAFETY: the channel is alive, and the id keeps it so. `raw` stays null on failure.
        unsafe { ffi::rdma_create_id(channel.0.as_ptr(), &raw mut raw, ptr::null_mut(), space) };
        Ok(Id { raw: created("create an RDMA id", raw)?, _channel: channel })
    }

    pub(in crate::rdma) async fn next(&self) -> Result<Event, RdmaError> {
        let event = self.0.async_io(Interest::READABLE, Channel::take_event).await;
        event.map_err(|error| RdmaError::Call("read the connection manager's events", error))
    }
}

/// Checks that the connection manager can be opened. Unlike [`Events`], this needs no tokio
/// runtime.
pub(super) fn check_manager() -> Result<(), RdmaError> {
    Channel::open().map(drop)
}

impl Channel {
    fn open() -> Result<Self, RdmaError> {
        check_library()?;
        // SAFETY: the library is loaded, and the call takes no arguments.
        let raw = unsafe { ffi::rdma_create_event_channel() };
        created("open the RDMA connection manager (rdma_ucm)", raw).map(Self)
    }

    fn take_event(self: &Arc<Self>) -> io::Result<Event> {
        let mut raw = ptr::null_mut();
        // SAFETY: the event is valid from here until it is acknowledged, and is copied before that.
        unsafe {
            if ffi::rdma_get_cm_event(self.0.as_ptr(), &raw mut raw) != 0 {
                return Err(io::Error::last_os_error());
            }
            let event = self.copy_event(&*raw);
            ffi::rdma_ack_cm_event(raw);
            Ok(event)
        }
    }

    /// # Safety
    /// `event` came from this channel, has not been acknowledged, and is copied only once.
    unsafe fn copy_event(self: &Arc<Self>, event: &ffi::rdma_cm_event) -> Event {
        match (event.event, NonNull::new(event.id)) {
            (
                kind::RDMA_CM_EVENT_ADDR_RESOLVED
                | kind::RDMA_CM_EVENT_ROUTE_RESOLVED
                | kind::RDMA_CM_EVENT_ESTABLISHED,
                _,
            ) => Event::Advanced,
            (kind::RDMA_CM_EVENT_CONNECT_REQUEST, Some(raw)) => {
                // SAFETY: ids in the TCP port space have connection parameters.
                let theirs = unsafe { event.param.conn };
                let data = NonNull::new(theirs.private_data.cast_mut()).map(|data| {
                    let bytes = theirs.private_data_len.into();
                    // SAFETY: librdmacm keeps this many bytes there for the event's life.
                    unsafe { slice::from_raw_parts(data.cast::<u8>().as_ptr(), bytes) }
                });
                Event::Request {
                    id: Id { raw, _channel: self.clone() },
                    token: data.and_then(<[u8]>::first_chunk).copied().map(Token),
                    read_depth: theirs.responder_resources,
                }
            }
            (other, _) => {
                // SAFETY: the library returns a static string for any number.
                let cause = unsafe { CStr::from_ptr(ffi::rdma_event_str(other)) };
                Event::Ended { id: IdKey(event.id.addr()), cause: cause.to_str().unwrap_or("?") }
            }
        }
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the pointer is valid until `self` is dropped, and its `fd` never changes.
        unsafe { self.0.as_ref().fd }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw(self.as_raw_fd()) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: every id held the channel alive, so none is left.
        unsafe { ffi::rdma_destroy_event_channel(self.0.as_ptr()) };
    }
}

impl Id {
    pub(in crate::rdma) fn key(&self) -> IdKey {
        IdKey(self.raw.addr().get())
    }

    pub(super) fn as_ptr(&self) -> *mut ffi::rdma_cm_id {
        self.raw.as_ptr()
    }

    /// Binds to the device that has `address`, and returns the connection manager's port number
    /// that this id has got.
    pub(in crate::rdma) fn bind(&mut self, address: SocketAddr) -> Result<u16, RdmaError> {
        let address = SockAddr::from(address);
        // SAFETY: the address is only read. IPv4 and IPv6 keep their ports in the same place.
        unsafe {
            let status = ffi::rdma_bind_addr(self.as_ptr(), address.as_ptr().cast_mut().cast());
            succeeded("bind an RDMA address", status)?;
            Ok(u16::from_be((*self.as_ptr()).route.addr.src_addr_union.src_sin.sin_port))
        }
    }

    pub(in crate::rdma) fn listen(&mut self, backlog: u16) -> Result<(), RdmaError> {
        // SAFETY: `self` owns the id, so the pointer is valid.
        succeeded("listen for RDMA", unsafe { ffi::rdma_listen(self.as_ptr(), backlog.into()) })
    }

    pub(in crate::rdma) fn resolve_address(
        &mut self,
        from: SocketAddr,
        to: SocketAddr,
        timeout: Duration,
    ) -> Result<(), RdmaError> {
        let addresses = [SockAddr::from(from), SockAddr::from(to)];
        let [from, to] = addresses.each_ref().map(|address| address.as_ptr().cast_mut().cast());
        // SAFETY: the addresses are only read.
        let status = unsafe { ffi::rdma_resolve_addr(self.as_ptr(), from, to, millis(timeout)) };
        succeeded("resolve an RDMA address", status)
    }

    /// Starts to resolve the route. The donor's end of the connection takes its `traffic_class`
    /// from the route too.
    pub(in crate::rdma) fn resolve_route(
        &mut self,
        traffic_class: Option<u8>,
        timeout: Duration,
    ) -> Result<(), RdmaError> {
        // Ignore a failure to set the timeout: each transfer's own deadline still applies.
        self.set(RDMA_OPTION_ID_ACK_TIMEOUT, ACK_TIMEOUT_EXPONENT);
        if let Some(class) = traffic_class {
            succeeded("set the RDMA traffic class", self.set(RDMA_OPTION_ID_TOS, class))?;
        }
        // SAFETY: `self` owns the id, so the pointer is valid.
        let status = unsafe { ffi::rdma_resolve_route(self.as_ptr(), millis(timeout)) };
        succeeded("resolve an RDMA route", status)
    }

    fn set(&mut self, option: c_int, mut value: u8) -> c_int {
        // SAFETY: the id is alive, and the value is only read.
        unsafe {
            ffi::rdma_set_option(self.as_ptr(), RDMA_OPTION_ID, option, (&raw mut value).cast(), 1)
        }
    }

    pub(super) fn connect(&mut self, token: Token, read_depth: u8) -> Result<(), RdmaError> {
        let mut ours = ffi::rdma_conn_param {
            private_data: token.0.as_ptr().cast(),
            private_data_len: 16,
            initiator_depth: read_depth,
            ..parameters()
        };
        // SAFETY: the parameters and the token outlive the call.
        succeeded("connect by RDMA", unsafe { ffi::rdma_connect(self.as_ptr(), &raw mut ours) })
    }

    pub(super) fn accept(&mut self, read_depth: u8) -> Result<(), RdmaError> {
        let mut ours = ffi::rdma_conn_param { responder_resources: read_depth, ..parameters() };
        // SAFETY: the parameters outlive the call.
        let status = unsafe { ffi::rdma_accept(self.as_ptr(), &raw mut ours) };
        succeeded("accept an RDMA connection", status)
    }

    pub(in crate::rdma) fn reject(self) {
        // SAFETY: the id is alive, and no data is passed.
        unsafe { ffi::rdma_reject(self.as_ptr(), ptr::null(), 0) };
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: a queue pair owns its id, so any queue pair of this id is already destroyed. No
        // event is unacknowledged, because each is acknowledged as it is read.
        unsafe { ffi::rdma_destroy_id(self.as_ptr()) };
    }
}

/// The parameters that both ends start from. Each end leaves one read depth at zero, since only the
/// borrower reads: mlx5, irdma, cxgb4 and bnxt_re all take that, and cxgb4 draws every connection's
/// `responder_resources` from one budget. Nothing is sent to a receive queue, so no RNR retry is
/// needed.
fn parameters() -> ffi::rdma_conn_param {
    ffi::rdma_conn_param {
        private_data: ptr::null(),
        private_data_len: 0,
        responder_resources: 0,
        initiator_depth: 0,
        flow_control: 0,
        retry_count: RETRIES,
        rnr_retry_count: 0,
        srq: 0,
        qp_num: 0,
    }
}

fn millis(duration: Duration) -> c_int {
    duration.as_millis().try_into().unwrap_or(c_int::MAX)
}
