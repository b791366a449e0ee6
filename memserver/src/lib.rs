//! The donor daemon: lends this machine's RAM.
