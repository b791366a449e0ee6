//! What a queue hands to other threads.

use std::io;

use crossbeam_channel::{Receiver, Sender};
use swapmeet_host::{EventFd, harden};

use super::{Mailbox, Notice, ReturnChannel};
use crate::queue_core::Broken;

/// The threads that do what a queue may not wait for.
#[derive(Clone)]
pub(crate) struct Helpers {
    halter: Sender<Halting>,
    pub(crate) controller: EventFd,
}

/// A connection on its way to be halted.
struct Halting {
    broken: Broken,
    reconnector: Option<ReturnChannel>,
    mailbox: Mailbox,
}

impl Helpers {
    /// For queues that have at most so many `connections` between them.
    pub(crate) fn start(connections: usize) -> io::Result<Self> {
        let (halter, broken) = crossbeam_channel::bounded(connections);
        harden::spawn("halter", || halt_all(broken))?;
        Ok(Self { halter, controller: EventFd::new()? })
    }

    /// Never blocks.
    pub(super) fn halt(
        &self,
        broken: Broken,
        reconnector: Option<ReturnChannel>,
        mailbox: Mailbox,
    ) {
        let _ = self.halter.try_send(Halting { broken, reconnector, mailbox });
    }
}

/// Halts the connections that queues give up, so that their requests can go to other copies.
///
/// It has a thread of its own and needs no new memory. Connecting does, and may have to wait for
/// the very swap-out that a broken connection is holding up.
fn halt_all(connections: Receiver<Halting>) {
    for Halting { broken: Broken { donor, connection, fault }, reconnector, mailbox } in connections
    {
        let remains = connection.halt();
        mailbox.send(Notice::Halted(donor));
        let _ = reconnector.map(|reconnector| reconnector.send((fault, remains)));
    }
}
