//! Tests that cross crates: real processes and guests.
