//! A cache's origin: the slow file or device behind it, and the threads that do the origin's
//! blocking I/O so that the queue's thread need not.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::Errno;
use swapmeet_host::{file_lock, harden, next_data};
use swapmeet_protocol::VolumeId;
use swapmeet_protocol::limits::{PAGE_BYTES, VOLUME_BYTES};
use swapmeet_queue::{Mailbox, to_bytes, to_usize};
use swapmeet_transport::{Loan, Tag};
use twox_hash::XxHash64;

/// How many threads do I/O on the origin, and so how many requests it gets at once.
const THREADS: usize = 16;
const FILE_BLOCK_BYTES: u32 = 512;

#[repr(align(4096))]
struct Aligned([u8; 16 * PAGE_BYTES]);
static ZEROS: Aligned = Aligned([0; _]);

/// An open origin: the slow file or device that a cache serves. Other writers are kept out by
/// locks, and from a block device also by `O_EXCL`.
pub struct Origin {
    file: File,
    /// The same file opened with `O_DIRECT`, to bypass the page cache where possible. `None` if
    /// that is refused, and for a block device, whose `file` is direct already.
    direct: Option<File>,
    /// The size of the origin.
    pub size_bytes: u64,
    /// The smallest unit that the origin can write.
    pub block_bytes: u32,
    /// True if the origin is open only for reading.
    pub is_read_only: bool,
    /// A hash of the origin's device numbers, inode and size, and of whether it is read-only. A
    /// cache's id ends with it.
    fingerprint: [u8; 8],
}

/// Why a path cannot be an origin, the file or device behind a cache.
#[derive(Debug, thiserror::Error)]
pub enum OriginError {
    /// The path cannot be opened, for example because it is missing or access is denied.
    #[error("cannot open the origin {0:?}: {1}. Check --origin")]
    Open(PathBuf, io::Error),
    /// The origin can be read, but not written.
    #[error("cannot open the origin {0:?} to write: {1}. To serve it as it is, use --read-only")]
    ReadOnly(PathBuf, io::Error),
    /// Something else is using the origin, and its writes would bypass the cache.
    #[error("the origin {0:?} is mounted, or in use by another program. Stop that first")]
    InUse(PathBuf),
    /// The path is neither a file nor a block device, or its size or block size is out of range.
    #[error(
        "{0:?} cannot be an origin. Give --origin a file or block device that is not empty, and \
         has at most 16 TiB in blocks of at most 4 KiB"
    )]
    Unfit(PathBuf),
}

/// One operation for the threads of the origin (the backing file or device) to carry out.
pub struct Job {
    /// The tag of the request that the job is for.
    pub tag: Tag,
    /// Where in the origin the job starts, in bytes.
    pub offset: u64,
    /// The operation.
    pub work: Work,
}

/// The kinds of [`Job`].
pub enum Work {
    /// Fill the buffer from the origin.
    Read(Loan),
    /// Write the buffer to the origin.
    Write(Loan),
    /// Set bytes of the origin to zero.
    Zero {
        /// How many.
        bytes: u64,
        /// True if the origin may give up the room for them.
        may_punch: bool,
    },
    /// Set each byte of the buffer to 1 if the next page of the origin is a hole, and otherwise to
    /// 0.
    FindHoles(Loan),
    /// Make all that has been written durable.
    Flush,
}

/// The queue's end of the channels to and from the origin's threads.
pub struct OriginHandle {
    /// Takes jobs for the origin. It must have room for a job from every tag, because the queue
    /// cannot wait to send.
    pub jobs: Sender<Job>,
    /// The outcome of each job. The job's [`Loan`] is dropped before its outcome is sent, so the
    /// queue may use the buffer again.
    pub outcomes: Receiver<(Tag, Outcome)>,
}

/// The origin's end of an [`OriginHandle`]. If it is dropped, every job fails.
pub struct JobQueue {
    /// The jobs to carry out, in any order.
    pub jobs: Receiver<Job>,
    /// Where to report each job's outcome, after any [`Loan`] of a buffer in the job has been
    /// dropped.
    pub outcomes: Sender<(Tag, Outcome)>,
}

impl OriginHandle {
    /// Makes both ends of the channels to an origin, for a queue with this many `tags`.
    pub fn channel(tags: Tag) -> (Self, JobQueue) {
        let (jobs, job_receiver) = crossbeam_channel::bounded(tags.into());
        let (outcome_sender, outcomes) = crossbeam_channel::bounded(tags.into());
        (Self { jobs, outcomes }, JobQueue { jobs: job_receiver, outcomes: outcome_sender })
    }
}

/// How long a [`Job`] took, or why it failed.
type Outcome = Result<Duration, Errno>;

fn fingerprint(file: &File, size_bytes: u64, is_read_only: bool) -> io::Result<[u8; 8]> {
    let node = file.metadata()?;
    let identity = [node.dev(), node.ino(), node.rdev(), size_bytes].map(u64::to_le_bytes);
    Ok(XxHash64::oneshot(is_read_only.into(), identity.as_flattened()).to_le_bytes())
}

impl Origin {
    /// Opens the file or block device at `path`, and keeps other writers out.
    pub fn open(path: &Path, is_read_only: bool) -> Result<Self, OriginError> {
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::ResourceBusy | io::ErrorKind::WouldBlock => {
                OriginError::InUse(path.into())
            }
            io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem
                if !is_read_only && File::open(path).is_ok() =>
            {
                OriginError::ReadOnly(path.into(), error)
            }
            _ => OriginError::Open(path.into(), error),
        };
        let open = |flags: OFlags| {
            File::options()
                .read(true)
                .write(!is_read_only)
                .custom_flags(flags.bits().cast_signed())
                .open(path)
        };
        let kind = path.metadata().map_err(failed)?.file_type();
        let (mut file, direct) = match (kind.is_block_device(), kind.is_file()) {
            (true, _) => (open(OFlags::EXCL | OFlags::DIRECT).map_err(failed)?, None),
            (_, true) => (open(OFlags::empty()).map_err(failed)?, open(OFlags::DIRECT).ok()),
            _ => return Err(OriginError::Unfit(path.into())),
        };
        file_lock::exclude_writers(&file, is_read_only).map_err(failed)?;
        let size_bytes = file.seek(SeekFrom::End(0)).map_err(failed)?;
        let block_bytes = rustix::fs::ioctl_blksszget(&file).unwrap_or(FILE_BLOCK_BYTES);
        if !(1..=*VOLUME_BYTES.end()).contains(&size_bytes) || block_bytes as usize > PAGE_BYTES {
            return Err(OriginError::Unfit(path.into()));
        }
        let fingerprint = fingerprint(&file, size_bytes, is_read_only).map_err(failed)?;
        Ok(Self { file, direct, size_bytes, block_bytes, is_read_only, fingerprint })
    }

    /// True if `path` still leads to the origin of the running `cache`, and that has the same size.
    /// This takes no lock.
    pub fn is_at(path: &Path, is_read_only: bool, cache: VolumeId) -> io::Result<bool> {
        // A named pipe must not block the open.
        let flags = OFlags::NONBLOCK.bits().cast_signed();
        let mut file =
            File::options().read(true).write(!is_read_only).custom_flags(flags).open(path)?;
        let size_bytes = file.seek(SeekFrom::End(0))?;
        Ok(cache.0.ends_with(&fingerprint(&file, size_bytes, is_read_only)?))
    }

    /// An id for a new cache of this origin: half random, and half the origin's fingerprint.
    pub fn new_id(&self) -> VolumeId {
        let mut id = VolumeId::random();
        id.0[8..].copy_from_slice(&self.fingerprint);
        id
    }

    /// True if this is the file or device for which the id `cache` was made.
    pub fn is_behind(&self, cache: VolumeId) -> bool {
        cache.0.ends_with(&self.fingerprint)
    }

    /// Starts the origin's threads. They wake `queue` after each job, and end when the
    /// [`OriginHandle`] is dropped.
    pub(crate) fn serve(
        self: &Arc<Self>,
        JobQueue { jobs, outcomes }: JobQueue,
        queue: &Mailbox,
    ) -> io::Result<()> {
        for _ in 0..THREADS {
            let (origin, jobs, outcomes, queue) =
                (self.clone(), jobs.clone(), outcomes.clone(), queue.clone());
            harden::spawn("origin", move || {
                for Job { tag, offset, work } in jobs {
                    let start = Instant::now();
                    let done = origin.carry_out(offset, work).map_err(|error| {
                        log::warn!("the origin has failed: {error}");
                        Errno::from_io_error(&error).unwrap_or(Errno::IO)
                    });
                    let _ = outcomes.send((tag, done.map(|()| start.elapsed())));
                    queue.wake();
                }
            })?;
        }
        Ok(())
    }

    pub(crate) fn carry_out(&self, offset: u64, work: Work) -> io::Result<()> {
        match work {
            Work::Read(loan) => self.transfer(|file| loan.read_from(file.as_fd(), offset)),
            Work::Write(loan) => self.transfer(|file| loan.write_to(file.as_fd(), offset)),
            Work::Zero { bytes, may_punch } => self.zero(offset, bytes, may_punch),
            Work::FindHoles(loan) => {
                self.find_holes(offset, &loan);
                Ok(())
            }
            Work::Flush if self.is_read_only => Ok(()),
            Work::Flush => self.file.sync_data(),
        }
    }

    /// Runs `transfer` with direct I/O if possible. Falls back to the page cache on `EINVAL`, by
    /// which direct I/O refuses a range that is not aligned to the blocks beneath the file.
    fn transfer(&self, transfer: impl Fn(&File) -> io::Result<()>) -> io::Result<()> {
        match self.direct.as_ref().map(&transfer) {
            Some(Err(error)) if Errno::from_io_error(&error) == Some(Errno::INVAL) => {
                transfer(&self.file)
            }
            outcome => outcome.unwrap_or_else(|| transfer(&self.file)),
        }
    }

    /// Marks the pages from `offset` in `loan`, as [`Work::FindHoles`] says. A page that has any
    /// data is no hole.
    fn find_holes(&self, offset: u64, loan: &Loan) {
        let (mut searched, end) = (offset, offset + to_bytes(loan.bytes() as u64));
        loan.fill(0..loan.bytes(), 1);
        while let Some(data) = next_data(&self.file, searched..end) {
            let [first, last] = [data.start, data.end].map(|it| to_usize(it - offset));
            loan.fill(first / PAGE_BYTES..last.div_ceil(PAGE_BYTES), 0);
            searched = data.end;
        }
    }

    fn zero(&self, offset: u64, bytes: u64, may_punch: bool) -> io::Result<()> {
        let fallocate = |mode| {
            rustix::fs::fallocate(&self.file, mode | FallocateFlags::KEEP_SIZE, offset, bytes)
                .is_ok()
        };
        if may_punch && fallocate(FallocateFlags::PUNCH_HOLE)
            || fallocate(FallocateFlags::ZERO_RANGE)
        {
            return Ok(());
        }
        (0..bytes).step_by(ZEROS.0.len()).try_for_each(|done| {
            let zeros = &ZEROS.0[..ZEROS.0.len().min(to_usize(bytes - done))];
            self.transfer(|file| file.write_all_at(zeros, offset + done))
        })
    }
}
