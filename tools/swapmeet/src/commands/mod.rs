//! The subcommands.

pub(crate) mod attach;
pub(crate) mod cache;
pub(crate) mod create;
pub(crate) mod delete;
pub(crate) mod detach;
pub(crate) mod doctor;
pub(crate) mod drain;
pub(crate) mod forget;
pub(crate) mod lend;
pub(crate) mod offload;
pub(crate) mod pool;
pub(crate) mod scratch;
pub(crate) mod status;
pub(crate) mod swap;
pub(crate) mod top;
