//! Finds the parts of a sparse file that hold data.

use std::fs::File;
use std::ops::Range;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// The first range within `bytes` of `file` that may hold data. `None` if all are in holes, or past
/// the end. A file that cannot tell, such as a block device, has data everywhere. This moves the
/// file's position.
pub fn next_data(file: &File, bytes: Range<u64>) -> Option<Range<u64>> {
    let start = match seek(file, SeekFrom::Data(bytes.start)) {
        Err(Errno::NXIO) => return None,
        found => found.unwrap_or(bytes.start),
    };
    let end = seek(file, SeekFrom::Hole(start)).ok().filter(|&end| end > start);
    Some(start..end.unwrap_or(u64::MAX).min(bytes.end)).filter(|data| !data.is_empty())
}
