//! A worker's end of the link to its parent.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, bail};
use futures_util::future::select_ok;
use swapmeet_cli::key_watch::{HeldKeys, Role};
use swapmeet_host::harden;
use swapmeet_nbd_target::Handover;
use swapmeet_protocol::{Keyring, Name, RELEASE, VolumeId};
use swapmeet_volume::{Access, RestartState};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;

use crate::link::{self, Link, PoolConfig, ToParent, ToWorker, WorkerConfig};
use crate::socket::{Answer, Caller};

/// A running worker's link to its parent, which may have died.
pub(crate) struct ParentLink {
    link: Rc<Link>,
    held: watch::Receiver<HeldKeys>,
    /// The number of each pause that the parent asks for, and `None` when that pause is to end.
    pub(crate) pauses: Option<mpsc::UnboundedReceiver<Option<u64>>>,
}

/// What a worker starts with.
pub(crate) struct Started {
    pub(crate) parent: ParentLink,
    pub(crate) config: WorkerConfig,
    /// Access to the pool, whose keys follow the key file.
    pub(crate) access: Access,
    pub(crate) handover: Option<Handover>,
}

/// Where a worker's keys go when they change.
struct KeySinks(watch::Sender<HeldKeys>, watch::Sender<Keyring>);

impl ParentLink {
    /// Waits until the parent says to start, and first answers any question whether this program
    /// could, with the help of `check_paths`. `key_file` is followed only if the parent dies.
    pub(crate) async fn start(
        key_file: &Path,
        check_paths: impl Fn(VolumeId) -> anyhow::Result<()>,
    ) -> anyhow::Result<Started> {
        let no_parent = "no parent has started this worker. Unset SWAPMEET_WORKER";
        let link = Rc::new(Link::of_stdin().context(no_parent)?);
        let (config, handover) = loop {
            match link.receive().await.context(no_parent)? {
                (ToWorker::Start { config, clients }, descriptors) => {
                    break (config, link::unpack(clients, descriptors));
                }
                (ToWorker::Check { pool, state_file }, _) => {
                    let answer = match check(pool, &state_file).await.and_then(&check_paths) {
                        Ok(()) => ToParent::Fit(Name::lossy(RELEASE)),
                        Err(error) => ToParent::Unfit(format!("{error:#}")),
                    };
                    link.send(&answer, &[])?;
                }
                _ => {}
            }
        };
        if config.is_real_time {
            harden::set_reach_into_reserve(true);
        }
        let (held_sink, held) = watch::channel(config.pool.keys.clone());
        let (keys_sink, keys) = watch::channel(config.pool.keys.keys.clone());
        let (pause_sink, pauses) = mpsc::unbounded_channel();
        spawn_local(listen(
            link.clone(),
            pause_sink,
            KeySinks(held_sink, keys_sink),
            key_file.into(),
        ));
        let mut access = access_of(config.pool.clone());
        access.keys = keys;
        Ok(Started { parent: Self { link, held, pauses: Some(pauses) }, config, access, handover })
    }

    pub(crate) fn keys(&self) -> HeldKeys {
        self.held.borrow().clone()
    }

    /// Sends `message`. That fails if the parent has died, which does no harm.
    pub(crate) fn tell(&self, message: &ToParent) {
        let _ = self.link.send(message, &[]);
    }

    /// Says that this worker has made the pause with this `number`.
    pub(crate) fn tell_paused(&self, number: u64, handover: Option<&Handover>) -> io::Result<()> {
        let (clients, descriptors) = link::pack(handover);
        self.link.send(&ToParent::Paused { number, clients }, &descriptors)
    }

    /// Passes a command that asks for a reload on to the parent, which answers it.
    pub(crate) fn pass_reload(&self, caller: Caller, name: &Name) {
        if self.link.send(&ToParent::Reload, &[caller.as_fd()]).is_err() {
            let reason =
                format!("{name} cannot reload, because its parent has died. Restart its unit");
            tokio::spawn(caller.answer(Answer::Refused(reason)));
        }
    }
}

impl KeySinks {
    fn set(&self, held: HeldKeys) {
        self.1.send_replace(held.keys.clone());
        self.0.send_replace(held);
    }
}

/// Takes the parent's messages until it dies, and then follows the key file in its place.
///
/// A worker with a parent reads no file: a read that waited for swap would keep the worker from
/// dying, and so from being replaced.
async fn listen(
    link: Rc<Link>,
    pauses: mpsc::UnboundedSender<Option<u64>>,
    keys: KeySinks,
    key_file: PathBuf,
) {
    loop {
        match link.receive().await {
            Ok((ToWorker::Keys(held), _)) => keys.set(held),
            Ok((ToWorker::Pause(number), _)) => _ = pauses.send(Some(number)),
            Ok((ToWorker::Resume, _)) => _ = pauses.send(None),
            Err(error) if error.kind() != io::ErrorKind::InvalidData => break,
            _ => {}
        }
    }
    let _ = pauses.send(None);
    let held = keys.0.borrow().clone();
    let Ok(mut changes) = held.follow(key_file, Role::Borrower) else {
        return log::warn!("the parent has died, and this worker cannot follow the key file");
    };
    while changes.changed().await.is_ok() {
        keys.set(changes.borrow().clone());
    }
}

fn access_of(PoolConfig { join, keys, local }: PoolConfig) -> Access {
    Access::new(join, keys.keys, local)
}

/// Fails unless this program can read `state_file`, and talk to one of the donors that it names.
/// Returns the volume's id.
async fn check(pool: PoolConfig, state_file: &Path) -> anyhow::Result<VolumeId> {
    // This loads the RDMA libraries, while the running worker can still make room for them.
    let _ = swapmeet_transport::rdma::check_devices();
    let Some((_, state)) = RestartState::of_boot(state_file, &swapmeet_host::identity())? else {
        bail!("the state file is being replaced, as by `set`. Try again");
    };
    let (access, donors) = (access_of(pool), state.donors.iter().flatten());
    let calls =
        donors.filter(|it| it.is_listed).map(|it| Box::pin(access.open(it.identity.address)));
    let calls = Vec::from_iter(calls);
    if !calls.is_empty() {
        select_ok(calls).await.context("none of the volume's donors answers it")?;
    }
    Ok(state.record.volume)
}
