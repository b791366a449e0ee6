//! The kinds of RDMA that the guests can have on their Ethernet.

use anyhow::{Result, bail};

/// Which of the kernel's software RDMA drivers the guests use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    /// Soft-RoCE, which sends UDP packets.
    SoftRoce,
    /// Software iWARP, which sends on the kernel's TCP sockets.
    Iwarp,
}

impl Fabric {
    /// The fabric that `SWAPMEET_LAB_FABRIC` names, or else Soft-RoCE.
    pub(crate) fn from_environment() -> Result<Self> {
        match std::env::var("SWAPMEET_LAB_FABRIC").unwrap_or_default().as_str() {
            "" | "roce" => Ok(Self::SoftRoce),
            "iwarp" => Ok(Self::Iwarp),
            other => bail!("{other:?} is no fabric; set SWAPMEET_LAB_FABRIC to roce or iwarp"),
        }
    }

    /// The driver's name for `rdma link add`. A guest's device has this name with a 0 after it.
    pub fn driver(self) -> &'static str {
        match self {
            Self::SoftRoce => "rxe",
            Self::Iwarp => "siw",
        }
    }

    /// The driver's kernel module.
    pub(crate) fn module(self) -> &'static str {
        match self {
            Self::SoftRoce => "rdma_rxe",
            Self::Iwarp => "siw",
        }
    }
}
