//! Repeats the DNS lookups of the host names in `--join`, in the background.
//!
//! A name may be added to the DNS after this daemon has started, or move to another address. A
//! lookup can block for many seconds, so the lookups run on a thread of their own.

use std::net::SocketAddr;
use std::time::Duration;
use std::{io, thread};

use tokio::sync::watch;

use crate::{Address, harden};

/// The pause between rounds of lookups while any name fails to resolve.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const REFRESH_INTERVAL: Duration = Duration::from_secs(30);

/// The latest addresses of a list of host names. The lookup thread ends once every clone is
/// dropped.
#[derive(Clone)]
pub struct Resolver(watch::Receiver<Vec<SocketAddr>>);

impl Resolver {
    /// Starts refreshing `names`. Until the first round ends, the result is `addresses`, which the
    /// caller got from an earlier lookup.
    pub fn start(names: Vec<Address>, addresses: Vec<SocketAddr>) -> io::Result<Self> {
        let (sender, receiver) = watch::channel(addresses);
        if !names.iter().all(Address::is_numeric) {
            harden::spawn_for_lookups("resolver", move || refresh(&names, &sender))?;
        }
        Ok(Self(receiver))
    }

    /// The addresses from the latest round of lookups. Never waits for a lookup.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.0.borrow().clone()
    }
}

/// The lookup thread. A name whose lookup fails keeps its previous addresses, since its host may be
/// up while the DNS is down.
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
