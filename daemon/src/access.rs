//! Builds an [`Access`] to the pool from `--join`, `--key-file` and `--network`. These functions
//! block while they look up host names.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::ensure;
use swapmeet_cli::{PoolFlags, wrong_usage};
use swapmeet_host::{Address, own_addresses};
use swapmeet_protocol::Keyring;
use swapmeet_volume::{Access, Seed};

/// Debian's `/etc/hosts` maps a host's own name to this address, where no memserver listens.
const OWN_NAME: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 1, 1));

/// Access for a command that needs a pool. Fails unless some name in `--join` can be looked up.
pub fn required(flags: &PoolFlags) -> anyhow::Result<Access> {
    if flags.join.is_empty() {
        wrong_usage("no donors are named. Name one with --join or in SWAPMEET_JOIN");
    }
    let (keys, mut unknown) = (flags.key_file.load()?, Vec::new());
    let look_up = |name: &Address| {
        let found = name.resolve().inspect_err(|error| unknown.push(format!("{name}: {error}")));
        Seed { name: name.to_string(), addresses: with_own(found.unwrap_or_default(), &keys) }
    };
    let mut access = Access::new(flags.join.iter().map(look_up).collect(), keys, None);
    let all = Vec::from_iter(access.addresses());
    ensure!(!all.is_empty(), "cannot look up any donor ({}). Check --join", unknown.join("; "));
    unknown.iter().for_each(|unknown| log::warn!("going on without {unknown}"));
    access.local = flags.network.as_ref().map(|network| network.own_address(&all)).transpose()?;
    Ok(access)
}

/// Access for a cache, which can work without a pool. `--join` may be empty, or have only names
/// that cannot be looked up yet.
pub fn optional(flags: &PoolFlags) -> anyhow::Result<Access> {
    if flags.join.is_empty() {
        log::warn!("--join names no donor, so every read goes to the origin");
        return Ok(Access::new(Vec::new(), Keyring::none(), None));
    } else if !flags.resolve().0.is_empty() {
        return required(flags);
    }
    log::warn!("no name in --join can be looked up yet. Until one can, reads go to the origin");
    let seeds =
        flags.join.iter().map(|name| Seed { name: name.to_string(), addresses: Vec::new() });
    let local = flags.network.as_ref().and_then(|network| network.own_address(&[]).ok());
    Ok(Access::new(seeds.collect(), flags.key_file.load()?, local))
}

/// If a name has resolved to [`OWN_NAME`], it means this host, so this adds the host's real
/// addresses. Without a key, only loopback addresses are added.
fn with_own(mut addresses: Vec<SocketAddr>, keys: &Keyring) -> Vec<SocketAddr> {
    if let Some(port) = addresses.iter().find(|it| it.ip() == OWN_NAME).map(SocketAddr::port) {
        let own = own_addresses().unwrap_or_default().into_iter();
        let allowed = own.filter(|own| own.is_loopback() || !keys.is_public());
        addresses.extend(allowed.map(|own| SocketAddr::new(own, port)));
    }
    addresses
}
