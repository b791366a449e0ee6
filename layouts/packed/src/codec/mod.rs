//! The arithmetic of the packed layout: compressing a page, sealing it, and computing parity.
//!
//! Only constructors allocate, so all the rest may run on the path to swap.

mod compress;
pub mod parity;
mod seal;

pub use compress::{Codec, Compressor};
pub use seal::{Algorithm, Cipher};
