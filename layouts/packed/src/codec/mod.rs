//! Compression, sealing and parity.
