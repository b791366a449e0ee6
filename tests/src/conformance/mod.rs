//! The contract of a data connection, as one suite that every transport must pass.
//!
//! Both ends are in this process, and use only the transport crate's public API.

mod ends;

use std::any::Any;
use std::net::IpAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

use swapmeet_lab::{PAGE, PATIENCE};
use swapmeet_protocol::RemoteAddr;
use swapmeet_protocol::limits::{MAX_TRANSFER_BYTES, MAX_UNALIGNED_READ_BYTES};
use swapmeet_transport::Direction::{self, Read, Write};
use swapmeet_transport::{Buffers, Connection, Fault, Memory, Tag, Transfer, Transport};
use tokio::task::LocalSet;
use tokio::time::sleep;

use self::ends::{Ends, Real, Simulated};

const TAGS: Tag = 32;
const SLAB_BYTES: usize = TAGS as usize * MAX_TRANSFER_BYTES;

/// One volume with one slab, and a borrower's queue.
struct Rig<E> {
    ends: E,
    slab: RemoteAddr,
    buffers: Buffers,
    _memory: Box<dyn Any>,
}

/// Runs the suite between two ends at `address`. Panics where the contract is broken.
pub fn run(address: IpAddr, transport: Transport) {
    run_on(
        async |memory| Real::new(address, transport, memory).await,
        transport == Transport::Rdma,
    );
}

/// Runs the suite on the simulator's transport.
pub fn run_simulated() {
    run_on(async |_| Simulated::default(), false);
}

/// `is_rdma` adds the checks of what only a device does: making keys, and holding on to buffers.
fn run_on<E: Ends>(ends: impl AsyncFn(Memory) -> E, is_rdma: bool) {
    let rig = async || {
        let buffers = Buffers::new(TAGS, MAX_TRANSFER_BYTES).expect("there is memory");
        let ends = ends(buffers.memory()).await;
        let (memory, slab) = ends.lend(SLAB_BYTES);
        Rig { ends, slab, buffers, _memory: memory }
    };
    let suite = async {
        a_full_queue_of_writes_is_seen_at_once_by_another_connection(rig().await).await;
        nothing_outside_the_holders_slabs_can_be_reached(rig().await, rig().await).await;
        a_read_of_any_range_in_a_slab_brings_those_bytes_alone(rig().await).await;
        a_fenced_connection_changes_nothing(rig().await).await;
        if is_rdma {
            work_posted_after_the_donor_has_gone_is_halted_without_a_drop(rig().await).await;
            a_late_write_misses_a_new_slab_that_has_the_old_key(rig().await).await;
        }
        a_ticket_admits_once_and_only_until_the_next(rig().await).await;
        an_idle_connection_notices_that_the_donor_has_gone(rig().await).await;
    };
    let runtime = swapmeet_host::harden::runtime().expect("a runtime starts");
    LocalSet::new().block_on(&runtime, suite);
}

async fn a_full_queue_of_writes_is_seen_at_once_by_another_connection(mut rig: Rig<impl Ends>) {
    let (mut writer, mut reader) = (rig.connect(0).await, rig.connect(1).await);
    let bytes = |tag: Tag| (usize::from(tag) + 1) * PAGE;
    let fill = |tag: Tag| u8::try_from(tag).expect("a tag is small") + 1;
    let start = rig.slab;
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

async fn nothing_outside_the_holders_slabs_can_be_reached(
    mut rig: Rig<impl Ends>,
    mut other: Rig<impl Ends>,
) {
    let freed = rig.ends.lend(2 * PAGE).1;
    // Simulated keys count from 0 in each volume. The other volume gets three more slabs, so that
    // its last key is not also a key of the first volume.
    let others = [(); 3].map(|()| other.ends.lend(2 * PAGE));
    let own = rig.slab;
    let last_page = own.offset((SLAB_BYTES - PAGE) as u64);
    let before = own.offset((PAGE as u64).wrapping_neg());
    for outside in [last_page, before, freed, others[2].1] {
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
    assert_eq!(other.page(others[2].1).await, [0; PAGE]);
}

async fn a_read_of_any_range_in_a_slab_brings_those_bytes_alone(mut rig: Rig<impl Ends>) {
    let mut connection = rig.connect(0).await;
    // The data lies at the slab's end. Its period is a prime, so a misplaced read cannot match.
    let data = Vec::from_iter((0..251).cycle().take(MAX_TRANSFER_BYTES));
    let start = rig.slab.offset((SLAB_BYTES - data.len()) as u64);
    rig.buffers.get_mut(0).copy_from_slice(&data);
    rig.start(&mut *connection, 0, Write, 0..data.len(), start);
    assert_eq!(finish(&mut *connection, 1).await, Ok(vec![0]));

    let last = data.len() - 1;
    let ranges = [
        (0, 1),
        (PAGE - 1, 2),
        (8, PAGE),
        (PAGE, PAGE),
        (PAGE - 8, PAGE + 24),
        (3, MAX_UNALIGNED_READ_BYTES),
        (last, 1),
    ];
    for (tag, (offset, bytes)) in (0..).zip(ranges) {
        rig.buffers.get_mut(tag).fill(0xff);
        rig.start(&mut *connection, tag, Read, 5..5 + bytes, start.offset(offset as u64));
    }
    assert_eq!(finish(&mut *connection, 7).await, Ok(Vec::from_iter(0..7)));
    for (tag, (offset, bytes)) in (0..).zip(ranges) {
        let mut expected = vec![0xff; MAX_TRANSFER_BYTES];
        expected[5..5 + bytes].copy_from_slice(&data[offset..][..bytes]);
        assert!(rig.buffers.get_mut(tag) == expected, "{bytes} bytes at {offset}");
    }

    rig.start(&mut *connection, 0, Read, 0..2, start.offset(last as u64));
    assert!(finish(&mut *connection, 1).await.is_err(), "one byte is beyond the slab");
}

async fn a_fenced_connection_changes_nothing(mut rig: Rig<impl Ends>) {
    for is_replaced in [true, false] {
        let mut old = rig.connect(0).await;
        rig.buffers.get_mut(0).fill(1);
        rig.start(&mut *old, 0, Write, 0..PAGE, rig.slab);
        if is_replaced {
            drop(rig.ends.admit(0))
        } else {
            rig.ends.fence()
        }
        assert!(finish(&mut *old, 1).await.is_err());
        // Halting the connection ends the loan of its buffer, which the next read needs.
        let _deferred_drop = old.halt();
        assert_eq!(rig.page(rig.slab).await, [0; PAGE]);
    }
}

async fn a_late_write_misses_a_new_slab_that_has_the_old_key(mut rig: Rig<impl Ends>) {
    let mut connection = rig.connect(0).await;
    let freed = rig.ends.lend(SLAB_BYTES).1;
    let (_memory, new) = rig.ends.lend(SLAB_BYTES);
    // A device cannot be made to repeat a key, so send what the late write would be if it had.
    let late = RemoteAddr { key: new.key, ..freed };
    rig.buffers.get_mut(0).fill(1);
    rig.start(&mut *connection, 0, Write, 0..PAGE, late);
    assert!(finish(&mut *connection, 1).await.is_err(), "{freed:?} is inside {new:?}");
    let _deferred_drop = connection.halt();
    assert_eq!(rig.page(new).await, [0; PAGE]);
}

async fn a_ticket_admits_once_and_only_until_the_next(rig: Rig<impl Ends>) {
    let (voided, ticket) = (rig.ends.admit(0), rig.ends.admit(0));
    assert!(rig.ends.redeem(&voided).await.is_none());
    let first = rig.ends.redeem(&ticket).await;
    assert!(first.is_some() && rig.ends.redeem(&ticket).await.is_none());
}

async fn an_idle_connection_notices_that_the_donor_has_gone(rig: Rig<impl Ends>) {
    let mut connection = rig.connect(0).await;
    rig.ends.fence();
    assert!(finish(&mut *connection, 1).await.is_err());
}

/// Destroying a queue pair can wait for swap-out, so a halt must leave that to its caller.
async fn work_posted_after_the_donor_has_gone_is_halted_without_a_drop(rig: Rig<impl Ends>) {
    let mut connection = rig.connect(0).await;
    rig.ends.fence();
    // Let the end of the connection reach this side's device first.
    sleep(Duration::from_millis(500)).await;
    rig.start(&mut *connection, 0, Write, 0..PAGE, rig.slab);
    assert!(finish(&mut *connection, 1).await.is_err());
    assert!(connection.halt().is_some());
}

impl<E: Ends> Rig<E> {
    async fn connect(&self, queue: u16) -> Box<dyn Connection> {
        self.ends.redeem(&self.ends.admit(queue)).await.expect("a fresh ticket admits")
    }

    fn start(
        &self,
        connection: &mut dyn Connection,
        tag: Tag,
        direction: Direction,
        local: Range<usize>,
        remote: RemoteAddr,
    ) {
        connection.start(Transfer { tag, direction, local: self.buffers.lend(tag, local), remote });
    }

    /// What a new connection reads at `place`.
    async fn page(&mut self, place: RemoteAddr) -> [u8; PAGE] {
        let mut connection = self.connect(1).await;
        self.start(&mut *connection, 0, Read, 0..PAGE, place);
        assert_eq!(finish(&mut *connection, 1).await, Ok(vec![0]));
        *self.buffers.get_mut(0).first_chunk().expect("a buffer has a page")
    }
}

/// Drives `connection` until `transfers` transfers are done, and returns their tags.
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
