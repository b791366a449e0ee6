//! The borrower's engine, and the loop that drives it.
