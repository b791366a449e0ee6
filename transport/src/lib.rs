//! Reads and writes on remote slabs, at both ends.
