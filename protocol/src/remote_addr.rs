//! How a borrower addresses a donor's memory.

use serde::{Deserialize, Serialize};

/// An address in a donor's memory, as data connections use it over both RDMA and TCP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteAddr {
    /// The address of the first byte.
    pub address: u64,
    /// The slab's access key (RDMA's rkey), valid only on the connections of the volume that holds
    /// the slab.
    pub key: u32,
}

impl RemoteAddr {
    /// The address `bytes` further into the same slab.
    pub fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}
