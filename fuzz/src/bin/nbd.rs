//! Fuzzes the NBD server's handshake, and its parsing of requests.

#![no_main]

use swapmeet_nbd_target::fuzz;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    fuzz::handshake(bytes);
    fuzz::requests(bytes, 100_000);
    fuzz::structured_requests(bytes, 100_000);
});
