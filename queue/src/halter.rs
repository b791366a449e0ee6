//! The thread that halts broken connections, so that their requests can go to other donors. To
//! *halt* a connection is to stop it, so that neither the NIC nor the kernel touches its buffers
//! any more.
//!
//! Halting can block, so a queue thread must not do it. Nor may the control thread: connecting
//! needs new memory, and so may wait for the very swap-out that a broken connection is holding up.
//! This thread is started in advance and needs no new memory.

use std::io;

use crossbeam_channel::{Receiver, Sender};
use swapmeet_host::harden;

use crate::core::Broken;
use crate::mailbox::{Mailbox, Notice, ReturnChannel};

/// A handle to the halter thread, which stops broken connections from touching their buffers. The
/// thread ends when every handle has been dropped.
#[derive(Clone)]
pub struct Halter(Sender<Job>);

struct Job {
    broken: Broken,
    reconnector: Option<ReturnChannel>,
    mailbox: Option<Mailbox>,
}

impl Halter {
    /// Starts the halter thread, for queues that have at most `connections` between them, and one
    /// standby.
    pub fn start(connections: usize) -> io::Result<Self> {
        let (sender, jobs) = crossbeam_channel::bounded(connections + 1);
        harden::spawn("halter", || halt_all(jobs))?;
        Ok(Self(sender))
    }

    /// Asks the halter thread to halt `broken`, and then to report that to the
    /// `reconnector`, which makes the next connection, and to the queue's `mailbox` if its engine
    /// is waiting for that. Never blocks.
    pub(crate) fn halt(
        &self,
        broken: Broken,
        reconnector: Option<ReturnChannel>,
        mailbox: Option<Mailbox>,
    ) {
        let _ = self.0.try_send(Job { broken, reconnector, mailbox });
    }
}

fn halt_all(jobs: Receiver<Job>) {
    for Job { broken: Broken { donor, connection, fault }, reconnector, mailbox } in jobs {
        let halted = connection.halt();
        mailbox.inspect(|mailbox| mailbox.send(Notice::Halted(donor)));
        let _ = reconnector.map(|reconnector| reconnector.send((fault, halted)));
    }
}
