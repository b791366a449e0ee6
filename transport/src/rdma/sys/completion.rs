//! Completion queues, each with a descriptor that becomes readable when a completion arrives.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::ffi::{self, ibv_wc_status as status};
use super::{ProtectionDomain, RdmaError, created, set_nonblocking};
use crate::Fault;

/// Receives a completion for each of a queue pair's work requests that is signalled or fails.
pub(in crate::rdma) struct CompletionQueue {
    raw: NonNull<ffi::ibv_cq>,
    channel: Channel,
    pub(super) domain: Arc<ProtectionDomain>,
}

struct Channel(NonNull<ffi::ibv_comp_channel>);

// SAFETY: a completion queue belongs to no thread.
unsafe impl Send for CompletionQueue {}

impl CompletionQueue {
    pub(in crate::rdma) fn new(
        domain: Arc<ProtectionDomain>,
        entries: usize,
    ) -> Result<Self, RdmaError> {
        let context = domain.device.as_ptr();
        // SAFETY: the domain keeps the device open.
        let raw = unsafe { ffi::ibv_create_comp_channel(context) };
        let channel = Channel(created("make an RDMA completion channel", raw)?);
        let entries = entries.try_into().unwrap_or(i32::MAX);
        let vector = domain.device.next_vector();
        // SAFETY: the domain keeps the device open, and the channel outlives the queue.
        let raw = unsafe {
            ffi::ibv_create_cq(context, entries, ptr::null_mut(), channel.0.as_ptr(), vector)
        };
        let raw = created("make an RDMA completion queue", raw);
        let raw = raw.map_err(|it| domain.device.limits.completion_queues.explain(it))?;
        let queue = Self { raw, channel, domain };
        set_nonblocking(queue.as_fd())?;
        Ok(queue)
    }

    /// Clears the descriptor, and has the next completion make it readable again. Completions that
    /// are already queued will not, so call [`Self::take`] afterwards.
    pub(in crate::rdma) fn rearm(&mut self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel serves only this queue, and does not block.
        unsafe {
            if ffi::ibv_get_cq_event(self.channel.0.as_ptr(), &raw mut queue, &raw mut context) == 0
            {
                ffi::ibv_ack_cq_events(self.as_ptr(), 1);
            }
            ffi::ibv_req_notify_cq(self.as_ptr(), 0);
        }
    }

    /// Removes the oldest completion, and returns its work request's id and outcome.
    pub(in crate::rdma) fn take(&mut self) -> Option<(u64, Result<(), Fault>)> {
        let mut completion = MaybeUninit::<ffi::ibv_wc>::zeroed();
        // SAFETY: there is room for one completion, which is plain numbers.
        let completion = unsafe {
            let taken = ffi::ibv_poll_cq(self.as_ptr(), 1, completion.as_mut_ptr());
            // A failed poll is treated as an empty queue. The transfers' deadlines then report it.
            (taken == 1).then(|| completion.assume_init())?
        };
        let outcome = match completion.status {
            status::IBV_WC_SUCCESS => Ok(()),
            status::IBV_WC_RETRY_EXC_ERR | status::IBV_WC_RESP_TIMEOUT_ERR => Err(Fault::Silent),
            status::IBV_WC_REM_ACCESS_ERR
            | status::IBV_WC_REM_INV_REQ_ERR
            | status::IBV_WC_REM_OP_ERR => Err(Fault::Refused),
            other => Err(Fault::Local(other)),
        };
        Some((completion.wr_id, outcome))
    }

    pub(super) fn as_ptr(&self) -> *mut ffi::ibv_cq {
        self.raw.as_ptr()
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw(self.channel.0.as_ref().fd) }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: a queue pair owns its completion queue, so any that used this one is already
        // destroyed. `rearm` acknowledged every event that it read.
        unsafe { ffi::ibv_destroy_cq(self.as_ptr()) };
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the one completion queue that used this channel is already destroyed.
        unsafe { ffi::ibv_destroy_comp_channel(self.0.as_ptr()) };
    }
}
