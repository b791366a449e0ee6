//! The calls into libibverbs and librdmacm, which are loaded at first use.
//!
//! The types and the inline calls come from `rdma-mummy-sys`. That crate has a loader too, but it
//! is C under the GPL. The linker leaves that loader out of the programs as long as nothing calls
//! it.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::transmute;
use std::ptr::NonNull;
use std::sync::LazyLock;

pub(super) use rdma_mummy_sys::*;

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(Library::load);

/// Loads the libraries on first use, and returns whether they were found. If not, the other
/// functions here panic.
pub(super) fn is_loaded() -> bool {
    LIBRARY.is_some()
}

/// Looks up the symbol `name`, which ends in a NUL, in librdmacm and in its dependency libibverbs.
/// Neither library is ever unloaded.
fn find(name: &str) -> Option<NonNull<c_void>> {
    let name = CStr::from_bytes_with_nul(name.as_bytes()).ok()?;
    // SAFETY: the file name and `name` are C strings, and the libraries' initializers do nothing
    // unsafe.
    unsafe {
        let library = NonNull::new(libc::dlopen(c"librdmacm.so.1".as_ptr(), libc::RTLD_NOW))?;
        NonNull::new(libc::dlsym(library.as_ptr(), name.as_ptr()))
    }
}

macro_rules! calls {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        struct Library {
            $($name: unsafe extern "C" fn($($type),*) -> $result,)*
        }

        impl Library {
            fn load() -> Option<Self> {
                Some(Self {$($name: {
                    type Call = unsafe extern "C" fn($($type),*) -> $result;
                    const _: Call = rdma_mummy_sys::$name;
                    let call = find(concat!(stringify!($name), "\0"))?;
                    // SAFETY: the `const _` above checks that `Call` is the symbol's type in the
                    // library's headers.
                    unsafe { transmute::<NonNull<c_void>, Call>(call) }
                },)*})
            }
        }

        $(pub(super) unsafe fn $name($($argument: $type),*) -> $result {
            let library = LIBRARY.as_ref().expect("there is no device without the libraries");
            // SAFETY: the library stays loaded, and this function's caller keeps the C function's
            // rules.
            unsafe { (library.$name)($($argument),*) }
        })*
    };
}

calls! {
    ibv_ack_async_event(event: *mut ibv_async_event) -> ();
    ibv_ack_cq_events(queue: *mut ibv_cq, events: c_uint) -> ();
    ibv_alloc_pd(device: *mut ibv_context) -> *mut ibv_pd;
    ibv_create_comp_channel(device: *mut ibv_context) -> *mut ibv_comp_channel;
    ibv_create_cq(device: *mut ibv_context, entries: c_int, context: *mut c_void,
        channel: *mut ibv_comp_channel, vector: c_int) -> *mut ibv_cq;
    ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int;
    ibv_dereg_mr(region: *mut ibv_mr) -> c_int;
    ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
    ibv_destroy_cq(queue: *mut ibv_cq) -> c_int;
    ibv_free_device_list(list: *mut *mut ibv_device) -> ();
    ibv_get_async_event(device: *mut ibv_context, event: *mut ibv_async_event) -> c_int;
    ibv_get_cq_event(channel: *mut ibv_comp_channel, queue: *mut *mut ibv_cq,
        context: *mut *mut c_void) -> c_int;
    ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
    ibv_modify_qp(pair: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int) -> c_int;
    ibv_query_device(device: *mut ibv_context, attributes: *mut ibv_device_attr) -> c_int;
    ibv_reg_mr(domain: *mut ibv_pd, start: *mut c_void, bytes: usize, access: c_int) -> *mut ibv_mr;
    rdma_accept(id: *mut rdma_cm_id, parameters: *mut rdma_conn_param) -> c_int;
    rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int;
    rdma_bind_addr(id: *mut rdma_cm_id, address: *mut libc::sockaddr) -> c_int;
    rdma_connect(id: *mut rdma_cm_id, parameters: *mut rdma_conn_param) -> c_int;
    rdma_create_event_channel() -> *mut rdma_event_channel;
    rdma_create_id(channel: *mut rdma_event_channel, id: *mut *mut rdma_cm_id,
        context: *mut c_void, space: rdma_port_space::Type) -> c_int;
    rdma_create_qp(id: *mut rdma_cm_id, domain: *mut ibv_pd,
        attributes: *mut ibv_qp_init_attr) -> c_int;
    rdma_destroy_event_channel(channel: *mut rdma_event_channel) -> ();
    rdma_destroy_id(id: *mut rdma_cm_id) -> c_int;
    rdma_destroy_qp(id: *mut rdma_cm_id) -> ();
    rdma_event_str(event: rdma_cm_event_type::Type) -> *const c_char;
    rdma_get_cm_event(channel: *mut rdma_event_channel, event: *mut *mut rdma_cm_event) -> c_int;
    rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int;
    rdma_reject(id: *mut rdma_cm_id, data: *const c_void, bytes: u8) -> c_int;
    rdma_resolve_addr(id: *mut rdma_cm_id, from: *mut libc::sockaddr, to: *mut libc::sockaddr,
        millis: c_int) -> c_int;
    rdma_resolve_route(id: *mut rdma_cm_id, millis: c_int) -> c_int;
    rdma_set_option(id: *mut rdma_cm_id, level: c_int, name: c_int, value: *mut c_void,
        bytes: usize) -> c_int;
}
