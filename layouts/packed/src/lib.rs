//! The packed layout.

pub mod codec;
