//! Swap to other machines' RAM.
