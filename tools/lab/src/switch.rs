//! The Ethernet switch between the guests. It runs in the lab's own process, so it keeps working
//! when any guest dies.

use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use crate::wire::{read_frame, write_frame};

/// How many frames may be queued for one guest. Further frames are dropped, so that a frozen guest
/// stalls no sender.
const QUEUE_FRAMES: usize = 4096;

pub(crate) type Mac = [u8; 6];

/// One guest's link to the switch.
#[derive(Clone)]
pub(crate) struct Link {
    ports: Arc<[Port]>,
    number: usize,
}

struct Port {
    mac: Mac,
    cut: AtomicBool,
    queue: Mutex<Option<SyncSender<Vec<u8>>>>,
}

/// Makes a switch, and returns a link for each address.
pub(crate) fn new(macs: &[Mac]) -> Vec<Link> {
    let port = |&mac| Port { mac, cut: AtomicBool::new(false), queue: Mutex::default() };
    let ports: Arc<[_]> = macs.iter().map(port).collect();
    (0..macs.len()).map(|number| Link { ports: ports.clone(), number }).collect()
}

impl Link {
    /// Returns a new socket for the guest's NIC, which replaces any earlier one on this link.
    pub(crate) fn plug(&self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let (queue, queued) = mpsc::sync_channel(QUEUE_FRAMES);
        let (input, link) = (ours.try_clone()?, self.clone());
        *self.ports[self.number].queue() = Some(queue);
        thread::spawn(move || deliver(&queued, ours));
        thread::spawn(move || link.forward(input));
        Ok(theirs)
    }

    /// Cuts or restores the link. A cut link drops every frame in both directions but keeps its
    /// carrier, so no guest is notified.
    pub(crate) fn set_cut(&self, cut: bool) {
        self.ports[self.number].cut.store(cut, Ordering::Relaxed);
    }

    fn forward(&self, input: UnixStream) {
        let (mut input, source) =
            (BufReader::with_capacity(1 << 17, input), &self.ports[self.number]);
        while let Ok(frame) = read_frame(&mut input) {
            let others = self.ports.iter().filter(|port| port.mac != source.mac);
            for port in others.filter(|port| !source.is_cut() && port.wants(&frame)) {
                let _dropped_if_full_or_dead =
                    port.queue().as_ref().map(|it| it.try_send(frame.clone()));
            }
        }
    }
}

impl Port {
    fn queue(&self) -> MutexGuard<'_, Option<SyncSender<Vec<u8>>>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_cut(&self) -> bool {
        self.cut.load(Ordering::Relaxed)
    }

    fn wants(&self, frame: &[u8]) -> bool {
        let multicast = frame.first().is_some_and(|byte| byte & 1 == 1);
        !self.is_cut() && (multicast || frame.starts_with(&self.mac))
    }
}

fn deliver(queued: &Receiver<Vec<u8>>, mut output: UnixStream) -> io::Result<()> {
    queued.iter().try_for_each(|frame| write_frame(&mut output, &frame))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MACS: [Mac; 3] = [[2, 0, 0, 0, 0, 0], [2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]];
    const BROADCAST: Mac = [0xff; 6];

    fn three_ports() -> [UnixStream; 3] {
        let sockets = Vec::from_iter(new(&MACS).iter().map(|link| link.plug().unwrap()));
        for socket in &sockets {
            socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        }
        sockets.try_into().unwrap()
    }

    #[test]
    fn a_frame_reaches_only_those_it_is_addressed_to() {
        let [mut a, mut b, mut c] = three_ports();
        write_frame(&mut a, &MACS[1]).unwrap();
        write_frame(&mut a, &BROADCAST).unwrap();
        assert_eq!(read_frame(&mut b).unwrap(), MACS[1]);
        assert_eq!(read_frame(&mut b).unwrap(), BROADCAST);
        assert_eq!(read_frame(&mut c).unwrap(), BROADCAST);
    }

    #[test]
    fn a_guest_that_reads_nothing_stalls_nobody() {
        let [mut a, _frozen, mut c] = three_ports();
        for _ in 0..4 * QUEUE_FRAMES {
            write_frame(&mut a, &MACS[1].repeat(100)).unwrap();
        }
        write_frame(&mut a, &MACS[2]).unwrap();
        assert_eq!(read_frame(&mut c).unwrap(), MACS[2]);
    }
}
