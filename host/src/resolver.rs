//! Keeps looking up the names in `--join`.
//!
//! A name may come into the DNS after its daemon has started, or move to another address. A lookup
//! can block for many seconds, so it has a thread of its own.

use std::net::SocketAddr;
use std::time::Duration;
use std::{io, thread};

use tokio::sync::watch;

use crate::{Address, harden};

/// The pause while some name cannot be looked up.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const REFRESH_INTERVAL: Duration = Duration::from_secs(30);

/// The latest addresses of some names. Its thread ends with its last clone.
#[derive(Clone)]
pub struct Resolver(watch::Receiver<Vec<SocketAddr>>);

impl Resolver {
    /// Starts out with `addresses`, which an earlier lookup of `names` has found.
    pub fn start(names: Vec<Address>, addresses: Vec<SocketAddr>) -> io::Result<Self> {
        let (sender, receiver) = watch::channel(addresses);
        if !names.iter().all(Address::is_numeric) {
            harden::spawn("resolver", move || refresh(&names, &sender))?;
        }
        Ok(Self(receiver))
    }

    /// It never waits for a lookup.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.0.borrow().clone()
    }
}

/// A name that fails keeps the addresses that it had, since the DNS may be all that is down.
fn refresh(names: &[Address], sender: &watch::Sender<Vec<SocketAddr>>) {
    let mut by_name = vec![Vec::new(); names.len()];
    while !sender.is_closed() {
        let mut pause = REFRESH_INTERVAL;
        for (name, addresses) in names.iter().zip(&mut by_name) {
            match name.resolve() {
                Ok(found) => *addresses = found,
                Err(_) => pause = RETRY_INTERVAL,
            }
        }
        sender.send_replace(by_name.concat());
        thread::sleep(pause);
    }
}
