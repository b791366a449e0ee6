//! Fuzzes the donor's end of a TCP data connection that has been admitted.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    swapmeet_transport::fuzz(bytes);
});
