//! A reliable connection's queue pair, and the posting of work to it.

use std::{mem, ptr};

use swapmeet_protocol::{RemoteAddr, Token};

use super::ffi::{self, ibv_wr_opcode as opcode};
use super::{CompletionQueue, Id, IdKey, RdmaError, succeeded};
use crate::{Direction, Fault};

/// The queue pair of one reliable connection. Dropping it fences the connection: the device moves
/// no more bytes for it.
pub(in crate::rdma) struct QueuePair {
    id: Id,
    pub(in crate::rdma) completions: CompletionQueue,
    /// Space, allocated in advance, to lay out one batch in the form that libibverbs takes.
    batch: Vec<(ffi::ibv_send_wr, ffi::ibv_sge)>,
}

/// One READ or WRITE.
pub(in crate::rdma) struct WorkRequest {
    pub(in crate::rdma) id: u64,
    pub(in crate::rdma) direction: Direction,
    pub(in crate::rdma) local: *mut u8,
    pub(in crate::rdma) local_key: u32,
    pub(in crate::rdma) bytes: usize,
    pub(in crate::rdma) remote: RemoteAddr,
    pub(in crate::rdma) is_signalled: bool,
}

// SAFETY: the raw pointers in `batch` are used only within one call to `post`, which sets them.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// Gives `id` a queue pair with room for `depth` work requests.
    pub(in crate::rdma) fn new(
        id: Id,
        completions: CompletionQueue,
        depth: usize,
    ) -> Result<Self, RdmaError> {
        let mut attributes = ffi::ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: completions.as_ptr(),
            recv_cq: completions.as_ptr(),
            srq: ptr::null_mut(),
            cap: ffi::ibv_qp_cap {
                max_send_wr: depth.try_into().unwrap_or(u32::MAX),
                max_send_sge: 1,
                // Nothing is ever received, but some devices refuse a queue of none.
                max_recv_wr: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: ffi::ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: 0,
        };
        let domain = completions.domain.as_ptr();
        // SAFETY: the queue pair owns the id and the completion queue, which keeps the domain.
        let status = unsafe { ffi::rdma_create_qp(id.as_ptr(), domain, &raw mut attributes) };
        succeeded("make an RDMA queue pair", status)
            .map_err(|it| completions.domain.device.limits.queue_pairs.explain(it))?;
        Ok(Self { id, completions, batch: Vec::with_capacity(depth) })
    }

    pub(in crate::rdma) fn key(&self) -> IdKey {
        self.id.key()
    }

    pub(in crate::rdma) fn connect(&mut self, token: Token, reads: u8) -> Result<(), RdmaError> {
        self.id.connect(token, reads)
    }

    pub(in crate::rdma) fn accept(&mut self, reads: u8) -> Result<(), RdmaError> {
        self.id.accept(reads)
    }

    /// Posts `requests` with one ring of the doorbell. After an error, some may have been posted.
    ///
    /// # Safety
    /// Nothing else may use a request's local bytes until it or a later one has completed, or the
    /// queue pair is destroyed.
    pub(in crate::rdma) unsafe fn post(
        &mut self,
        requests: impl Iterator<Item = WorkRequest>,
    ) -> Result<(), Fault> {
        self.batch.clear();
        self.batch.extend(requests.map(|request| request.to_ffi()));
        let mut first = ptr::null_mut();
        for (request, bytes) in self.batch.iter_mut().rev() {
            request.sg_list = bytes;
            request.next = first;
            first = request;
        }
        let mut refused = ptr::null_mut();
        // SAFETY: the list is fully linked, and the call copies it. This function's caller
        // guarantees that nothing else uses the local bytes.
        match unsafe { ffi::ibv_post_send(self.as_ptr(), first, &raw mut refused) } {
            0 => Ok(()),
            errno => Err(Fault::Local(errno.unsigned_abs())),
        }
    }

    /// Has the device fail, in order, all the work that it has not finished. Returns true if
    /// the device has let go of that work's memory already, so that no completion need be awaited.
    ///
    /// Software iWARP stops within the call. It never completes work that was posted after its
    /// socket had closed, so a caller that waited for the completions would wait in vain.
    pub(in crate::rdma) fn move_to_error(&mut self) -> bool {
        // SAFETY: the attributes are plain numbers, and only the state is read.
        let status = unsafe {
            let mut attributes: ffi::ibv_qp_attr = mem::zeroed();
            attributes.qp_state = ffi::ibv_qp_state::IBV_QPS_ERR;
            let mask = ffi::ibv_qp_attr_mask::IBV_QP_STATE.0.cast_signed();
            ffi::ibv_modify_qp(self.as_ptr(), &raw mut attributes, mask)
        };
        status == 0 && self.is_siw()
    }

    pub(in crate::rdma) fn is_siw(&self) -> bool {
        self.completions.domain.device.limits.is_siw
    }

    fn as_ptr(&self) -> *mut ffi::ibv_qp {
        // SAFETY: `self` owns the id, so its pointer is valid.
        unsafe { (*self.id.as_ptr()).qp }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the id has had this queue pair since `new`.
        unsafe { ffi::rdma_destroy_qp(self.id.as_ptr()) };
    }
}

impl WorkRequest {
    fn to_ffi(&self) -> (ffi::ibv_send_wr, ffi::ibv_sge) {
        // SAFETY: an `ibv_send_wr` is only numbers and raw pointers, so all zeros is a valid value.
        let mut request: ffi::ibv_send_wr = unsafe { mem::zeroed() };
        request.wr_id = self.id;
        request.num_sge = 1;
        request.opcode = match self.direction {
            Direction::Read => opcode::IBV_WR_RDMA_READ,
            Direction::Write => opcode::IBV_WR_RDMA_WRITE,
        };
        if self.is_signalled {
            request.send_flags = ffi::ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        request.wr.rdma = ffi::rdma_t { remote_addr: self.remote.address, rkey: self.remote.key };
        let bytes = ffi::ibv_sge {
            addr: self.local.expose_provenance() as u64,
            length: self.bytes.try_into().unwrap_or(u32::MAX),
            lkey: self.local_key,
        };
        (request, bytes)
    }
}
