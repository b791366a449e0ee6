//! Decides which donors hold which slabs.
