//! RDMA devices: finding them, their limits, and their asynchronous events.

use std::ffi::{CStr, c_int};
use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::ffi::{self, ibv_event_type as kind};
use super::{Events, Id, RdmaError, check_library, set_nonblocking, succeeded};
use crate::task::Task;

/// The vendor that the kernel's software iWARP reports.
const SIW_VENDOR_ID: u32 = 0x0062_6d74;

/// The device that has one of this host's addresses.
pub(in crate::rdma) struct Device {
    context: Arc<Context>,
    pub(in crate::rdma) limits: Limits,
    _watcher: Task,
}

/// What a device allows.
pub(in crate::rdma) struct Limits {
    /// The most work requests on one queue pair, each with room for its completion.
    pub(in crate::rdma) work_requests: usize,
    /// The most READs that one queue pair may have in flight.
    pub(in crate::rdma) reads_sent: u8,
    /// The most READs from its peer that one queue pair serves at once.
    pub(in crate::rdma) reads_served: u8,
    /// The largest memory region.
    pub(super) region_bytes: u64,
    pub(super) regions: Limit,
    pub(super) domains: Limit,
    pub(super) completion_queues: Limit,
    pub(super) queue_pairs: Limit,
    /// Whether the device is the kernel's software iWARP.
    pub(in crate::rdma) is_siw: bool,
}

/// How many objects of one kind a device has room for, among all the programs that use it.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    /// The limit's name in the output of `ibv_devinfo -v`.
    pub name: &'static str,
    /// The number of objects.
    pub count: u64,
}

impl Limit {
    /// Names this limit in `error`, if the device may have failed the call for lack of room.
    pub(super) fn explain(self, error: RdmaError) -> RdmaError {
        match error {
            RdmaError::Call(what, cause) if is_lack_of_room(&cause) => {
                RdmaError::Exhausted(what, cause, self)
            }
            error => error,
        }
    }
}

/// Drivers give `ENOMEM` or `ENOSPC`, and the RDMA cgroup controller gives `EAGAIN`.
fn is_lack_of_room(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::ENOSPC | libc::EAGAIN))
}

struct Context {
    /// An id bound to the device only to keep it open. librdmacm may close a device that has none.
    anchor: Id,
}

/// Checks that this host has an RDMA device. It opens none, so a broken one cannot hide the others.
pub fn check_devices() -> Result<(), RdmaError> {
    check_library()?;
    let mut count = 0;
    // SAFETY: the list is freed once, and none of its entries is used.
    unsafe {
        let list =
            NonNull::new(ffi::ibv_get_device_list(&raw mut count)).ok_or(RdmaError::NoDevice)?;
        ffi::ibv_free_device_list(list.as_ptr());
    }
    if count > 0 { Ok(()) } else { Err(RdmaError::NoDevice) }
}

/// Checks that this host has an RDMA device and the connection manager.
pub fn check_host() -> Result<(), RdmaError> {
    check_devices()?;
    super::cm::check_manager()
}

/// Checks that an RDMA device has `address`.
pub fn check_address(address: SocketAddr) -> Result<(), RdmaError> {
    check_devices()?;
    Context::at(address).map(drop)
}

/// True if an iWARP device has `address`.
pub fn is_iwarp_at(address: SocketAddr) -> Result<bool, RdmaError> {
    check_devices()?;
    Ok(Context::at(address)?.is_iwarp())
}

/// The most memory regions that the device at `address` allows. Needs a tokio runtime.
pub fn max_regions(address: SocketAddr) -> Result<u64, RdmaError> {
    check_devices()?;
    Ok(Context::at(address)?.limits()?.regions.count)
}

impl Device {
    pub(in crate::rdma) fn at(address: SocketAddr) -> Result<Self, RdmaError> {
        let context = Arc::new(Context::at(address)?);
        let limits = context.limits()?;
        let watcher = Task::spawn(context.clone().log_events(context.event_fd()?));
        Ok(Self { context, limits, _watcher: watcher })
    }

    /// Whether `id` is bound to this device.
    pub(in crate::rdma) fn has(&self, id: &Id) -> bool {
        // SAFETY: `id` is borrowed, so its pointer is valid.
        unsafe { (*id.as_ptr()).verbs == self.as_ptr() }
    }

    /// Whether `address` belongs to this device now. `None` if it belongs to no RDMA device.
    pub(in crate::rdma) fn has_address(&self, address: SocketAddr) -> Option<bool> {
        Context::at(address).ok().map(|context| context.as_ptr() == self.as_ptr())
    }

    pub(super) fn as_ptr(&self) -> *mut ffi::ibv_context {
        self.context.as_ptr()
    }

    /// The completion vector for a new completion queue. Queues on one vector share an interrupt,
    /// and so a CPU, so they take the vectors in turn. Each process starts at a different one.
    pub(super) fn next_vector(&self) -> c_int {
        static TAKEN: AtomicU32 = AtomicU32::new(0);
        // SAFETY: the context is open, and its number of vectors never changes.
        let vectors = unsafe { (*self.as_ptr()).num_comp_vectors }.max(1).cast_unsigned();
        (TAKEN.fetch_add(1, Relaxed).wrapping_add(std::process::id()) % vectors).cast_signed()
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.context.is_iwarp()
    }
}

impl Context {
    fn at(mut address: SocketAddr) -> Result<Self, RdmaError> {
        address.set_port(0);
        let mut anchor = Events::new()?.create_id()?;
        let (bound, context) = (anchor.bind(address), Self { anchor });
        match bound {
            Ok(_) if !context.as_ptr().is_null() => Ok(context),
            Err(RdmaError::Call(_, cause)) if is_lack_of_room(&cause) => {
                Err(RdmaError::NoRoomToOpen(cause))
            }
            _ => Err(RdmaError::NoDeviceAt(address.ip())),
        }
    }

    fn as_ptr(&self) -> *mut ffi::ibv_context {
        // SAFETY: `self` owns the id, so its pointer is valid.
        unsafe { (*self.anchor.as_ptr()).verbs }
    }

    fn device(&self) -> &ffi::ibv_device {
        // SAFETY: an open context keeps its device, which never changes.
        unsafe { &*(*self.as_ptr()).device }
    }

    fn is_iwarp(&self) -> bool {
        self.device().transport_type == ffi::ibv_transport_type::IBV_TRANSPORT_IWARP
    }

    fn limits(&self) -> Result<Limits, RdmaError> {
        let mut attributes = MaybeUninit::<ffi::ibv_device_attr>::zeroed();
        // SAFETY: the context is open, and the attributes are plain numbers.
        let attributes = unsafe {
            let status = ffi::ibv_query_device(self.as_ptr(), attributes.as_mut_ptr());
            succeeded("query the RDMA device", status)?;
            attributes.assume_init()
        };
        let depth = |reads: i32| u8::try_from(reads.clamp(1, 128)).unwrap_or(1);
        let limit = |name, count: i32| Limit { name, count: count.try_into().unwrap_or(0) };
        Ok(Limits {
            work_requests: attributes.max_qp_wr.min(attributes.max_cqe).try_into().unwrap_or(0),
            reads_sent: depth(attributes.max_qp_init_rd_atom),
            reads_served: depth(attributes.max_qp_rd_atom),
            region_bytes: attributes.max_mr_size,
            regions: limit("max_mr", attributes.max_mr),
            domains: limit("max_pd", attributes.max_pd),
            completion_queues: limit("max_cq", attributes.max_cq),
            queue_pairs: limit("max_qp", attributes.max_qp),
            is_siw: attributes.vendor_id == SIW_VENDOR_ID,
        })
    }

    /// Duplicates the device's descriptor for asynchronous events. Several `Device`s may watch one
    /// device, and epoll takes each descriptor only once.
    fn event_fd(&self) -> Result<AsyncFd<OwnedFd>, RdmaError> {
        // SAFETY: the descriptor is open for as long as the context is.
        let shared = unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) };
        set_nonblocking(shared)?;
        let failed = |error| RdmaError::Call("watch the RDMA device", error);
        let own = shared.try_clone_to_owned().map_err(failed)?;
        // SAFETY: an owned descriptor stays open until it is dropped.
        unsafe { AsyncFd::register_with_interest(own, Interest::READABLE) }
            .map_err(|error| failed(error.into()))
    }

    /// Reads the device's asynchronous events, which would otherwise pile up in the kernel, and
    /// logs the important ones. Connections learn of trouble from their own transfers, so the
    /// events serve only to explain it.
    async fn log_events(self: Arc<Self>, fd: AsyncFd<OwnedFd>) {
        const MESSAGES: [(u32, &str); 5] = [
            (kind::IBV_EVENT_DEVICE_FATAL as u32, "has failed"),
            (kind::IBV_EVENT_PORT_ERR as u32, "lost its link"),
            (kind::IBV_EVENT_PORT_ACTIVE as u32, "has its link again"),
            (kind::IBV_EVENT_CQ_ERR as u32, "overran a completion queue"),
            (kind::IBV_EVENT_QP_ACCESS_ERR as u32, "refused access outside a volume's slabs"),
        ];
        while let Ok(event) = fd.async_io(Interest::READABLE, |_| self.take_event()).await {
            if let Some((_, message)) = MESSAGES.iter().find(|(kind, _)| *kind == event) {
                // SAFETY: the device's name is NUL-terminated, and lives as long as the context.
                let name = unsafe { CStr::from_ptr(self.device().name.as_ptr()) };
                log::warn!("the RDMA device {} {message}", name.to_string_lossy());
            }
        }
    }

    fn take_event(&self) -> io::Result<u32> {
        let mut event = MaybeUninit::<ffi::ibv_async_event>::zeroed();
        let event = event.as_mut_ptr();
        // SAFETY: the context is open. The type is read as a number, because a newer library may
        // know more kinds than the enum does.
        unsafe {
            if ffi::ibv_get_async_event(self.as_ptr(), event) != 0 {
                return Err(io::Error::last_os_error());
            }
            ffi::ibv_ack_async_event(event);
            Ok((&raw const (*event).event_type).cast::<u32>().read())
        }
    }
}
