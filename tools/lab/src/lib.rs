//! Runs swapmeet on stock kernels in QEMU guests.
