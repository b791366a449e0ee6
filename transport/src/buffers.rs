//! A queue's I/O buffers, and the rule for sharing them with a device.
//!
//! The kernel and the NIC use the same memory, so nothing is copied in between. The program can
//! access a buffer only while no [`Loan`] of it exists, and a connection keeps each loan until its
//! device has finished with the bytes.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::{io, slice};

use swapmeet_protocol::limits::PAGE_BYTES;

use crate::Mapping;

/// Identifies a request within its queue, and the buffer that goes with it.
pub type Tag = u16;

/// One buffer for each tag of a queue.
pub struct Buffers {
    memory: Memory,
    slots: Box<[Arc<Slot>]>,
}

/// The memory behind one queue's [`Buffers`], for making connections that can reach it.
#[derive(Clone)]
pub struct Memory {
    pub(crate) mapping: Arc<Mapping>,
    /// The number of buffers, which is also the most transfers that a connection may hold.
    pub(crate) tags: usize,
}

/// Part of a buffer that a device (the NIC or the kernel) may be using. The program cannot access
/// the buffer until this is dropped.
pub struct Loan {
    slot: Arc<Slot>,
    range: Range<usize>,
}

/// One buffer. Each [`Loan`] holds a reference to its slot, so the `Arc`'s count shows whether a
/// device may be using the buffer.
struct Slot {
    mapping: Arc<Mapping>,
    offset: usize,
    bytes: usize,
}

impl Buffers {
    /// Allocates `tags` buffers of `bytes` each, locked in RAM where the host allows.
    pub fn new(tags: Tag, bytes: usize) -> io::Result<Self> {
        let tags = usize::from(tags);
        let mapping = Arc::new(Mapping::new(tags * bytes + PAGE_BYTES)?);
        let slot = |tag| Arc::new(Slot { mapping: mapping.clone(), offset: tag * bytes, bytes });
        let slots = (0..tags).map(slot).collect();
        Ok(Self { memory: Memory { mapping, tags }, slots })
    }

    /// What a connection needs in order to use these buffers.
    pub fn memory(&self) -> Memory {
        self.memory.clone()
    }

    /// Where a buffer starts, for a front end to tell the kernel.
    pub fn address(&self, tag: Tag) -> *const u8 {
        self.slots[usize::from(tag)].start()
    }

    /// A buffer's bytes.
    ///
    /// # Panics
    /// If any part of the buffer is still in a [`Loan`].
    pub fn get_mut(&mut self, tag: Tag) -> &mut [u8] {
        Slot::bytes_mut(&mut self.slots[usize::from(tag)])
    }

    /// The bytes of two different buffers.
    ///
    /// # Panics
    /// If the tags are equal, or if any part of either buffer is still in a [`Loan`].
    pub fn get_pair_mut(&mut self, tags: [Tag; 2]) -> [&mut [u8]; 2] {
        let slots = self.slots.get_disjoint_mut(tags.map(usize::from));
        slots.expect("the tags are of two buffers").map(Slot::bytes_mut)
    }

    /// Gives each of two tags the other's buffer. A [`Loan`] stays with the bytes that it covers.
    pub fn exchange(&mut self, one: Tag, other: Tag) {
        self.slots.swap(one.into(), other.into());
    }

    /// Lends `range` of a buffer to a device.
    ///
    /// # Panics
    /// If the range is outside the buffer.
    pub fn lend(&self, tag: Tag, range: Range<usize>) -> Loan {
        let slot = self.slots[usize::from(tag)].clone();
        assert!(range.start <= range.end && range.end <= slot.bytes, "outside the buffer");
        Loan { slot, range }
    }
}

impl Memory {
    /// The most transfers that can use this memory at once.
    pub fn tags(&self) -> usize {
        self.tags
    }

    /// The scratch page after the last buffer, which probes may overwrite.
    pub(crate) fn scratch(&self) -> *mut u8 {
        self.mapping.start().wrapping_add(self.mapping.bytes() - PAGE_BYTES)
    }
}

impl Loan {
    /// The address of the loan's first byte, which the device may use while the loan lasts.
    pub fn start(&self) -> *mut u8 {
        self.slot.start().wrapping_add(self.range.start)
    }

    /// How many bytes of the buffer this [`Loan`] covers.
    pub fn bytes(&self) -> usize {
        self.range.len()
    }

    /// Shortens this loan to its first `bytes`, and returns a loan of the rest, if there is any.
    pub fn split_off(&mut self, bytes: usize) -> Option<Self> {
        let rest = self.range.start.saturating_add(bytes)..self.range.end;
        self.range.end = self.range.end.min(rest.start);
        (!rest.is_empty()).then(|| Self { slot: self.slot.clone(), range: rest })
    }

    /// Fills the loaned bytes by reading `file` at `offset`.
    pub fn read_from(&self, file: BorrowedFd<'_>, offset: u64) -> io::Result<()> {
        // SAFETY: the bytes are part of the loan, so no slice of them exists.
        self.move_all(offset, |start, bytes, at| unsafe {
            libc::pread(file.as_raw_fd(), start.cast(), bytes, at)
        })
    }

    /// Sets the loaned bytes in `range` to `byte`.
    ///
    /// # Panics
    /// If `range` reaches past the loan.
    pub fn fill(&self, range: Range<usize>, byte: u8) {
        assert!(range.start <= range.end && range.end <= self.bytes(), "{range:?} is not on loan");
        // SAFETY: the bytes are part of the loan, so they are mapped and no slice of them exists.
        unsafe { self.start().add(range.start).write_bytes(byte, range.len()) };
    }

    /// Writes the loaned bytes to `file` at `offset`.
    pub fn write_to(&self, file: BorrowedFd<'_>, offset: u64) -> io::Result<()> {
        // SAFETY: the bytes are part of the loan, so they are mapped and no slice of them exists.
        self.move_all(offset, |start, bytes, at| unsafe {
            libc::pwrite(file.as_raw_fd(), start.cast(), bytes, at)
        })
    }

    /// Repeats `call`, a `pread` or a `pwrite`, until it has covered all the bytes of this
    /// [`Loan`].
    fn move_all(&self, offset: u64, call: impl Fn(*mut u8, usize, i64) -> isize) -> io::Result<()> {
        let mut done = 0;
        while done < self.bytes() {
            let at = (offset + done as u64).cast_signed();
            match usize::try_from(call(self.start().wrapping_add(done), self.bytes() - done, at)) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(bytes) => done += bytes,
                Err(_) if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {}
                Err(_) => return Err(io::Error::last_os_error()),
            }
        }
        Ok(())
    }
}

impl Slot {
    fn bytes_mut(this: &mut Arc<Self>) -> &mut [u8] {
        let slot = Arc::get_mut(this).expect("the buffer is on loan");
        // SAFETY: the slot is inside its mapping and overlaps no other. It has no loans, and none
        // can be made while `this` is borrowed.
        unsafe { slice::from_raw_parts_mut(slot.start(), slot.bytes) }
    }

    fn start(&self) -> *mut u8 {
        self.mapping.start().wrapping_add(self.offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_start_zeroed_and_do_not_overlap() {
        let mut buffers = Buffers::new(2, PAGE_BYTES).unwrap();
        drop(buffers.lend(0, 0..1));
        let other = buffers.lend(1, 0..1);
        buffers.get_mut(0).fill(1);
        drop(other);
        assert_eq!(buffers.get_mut(1), [0; PAGE_BYTES]);
    }

    #[test]
    #[should_panic = "on loan"]
    fn a_buffer_on_loan_cannot_be_touched() {
        let mut buffers = Buffers::new(1, PAGE_BYTES).unwrap();
        let _loan = buffers.lend(0, 0..1);
        buffers.get_mut(0);
    }
}
