//! Fuzzes gossip: each input arrives once unauthenticated, and once sealed with the pool's key.

#![no_main]

use std::time::{Duration, Instant};

use swapmeet_allocator::Membership;
use swapmeet_protocol::{Identity, Incarnation, Key, Name, Seal};

const OWN: Incarnation = Incarnation([0; 16]);

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (name, address, now) = (Name::lossy("a"), ([127, 0, 0, 1], 1).into(), Instant::now());
    let identity = Identity { zone: name.clone(), name, address, incarnation: OWN };
    let mut membership = Membership::new(identity, &Key::NONE.into());
    membership.handle_datagram(bytes, now);
    assert!(membership.poll_datagram(now).is_none() && membership.members().len() == 1);

    let sealed = Seal::new(&Key::NONE.into(), Incarnation([1; 16])).close(OWN, bytes).remove(0);
    membership.handle_datagram(&sealed, now);
    membership.meet(postcard::from_bytes(bytes).unwrap_or_default(), now);
    (1..20).for_each(|second| membership.handle_time(now + Duration::from_secs(second)));
    assert_eq!(membership.own().identity.incarnation, OWN);
});
