//! Fuzzes the handshake on a donor's port, the decoding of control messages, and the form in which
//! an older peer is sent a record.

#![no_main]

use futures_util::FutureExt;
use swapmeet_protocol::{Caller, Key, Reply, Request, Version};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let stream = tokio::io::join(bytes, tokio::io::sink());
    let caller = Caller::accept(stream, &Key::random().into()).now_or_never();
    assert!(!matches!(caller, Some(Ok(Caller::Control(_)))), "it was admitted without the key");
    if let Ok(Request::Store(record)) = postcard::from_bytes(bytes)
        && record.is_valid()
        && let Reply::Record(older) = Reply::Record(record).for_version(Version::FIRST)
    {
        assert!(older.is_valid() && older.version() == Version::FIRST);
    }
    if let Ok(Reply::Refused(refusal)) = postcard::from_bytes(bytes) {
        assert!(!refusal.to_string().contains(char::is_control));
    }
});
