//! The Ethernet switch between the guests. It lives in the lab, so it outlives any of them.

use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use crate::wire::{read_frame, write_frame};

/// Frames that may wait for one guest. Later ones are dropped, so a frozen guest stalls nobody.
const QUEUE_FRAMES: usize = 4096;

pub(crate) type Mac = [u8; 6];

/// One guest's link to the switch.
pub(crate) struct Link {
    mac: Mac,
    cut: AtomicBool,
    queue: SyncSender<Vec<u8>>,
}

impl Link {
    /// A cut link loses every frame both ways but keeps its carrier, so nobody is told.
    pub(crate) fn set_cut(&self, cut: bool) {
        self.cut.store(cut, Ordering::Relaxed);
    }

    fn is_cut(&self) -> bool {
        self.cut.load(Ordering::Relaxed)
    }

    fn wants(&self, frame: &[u8]) -> bool {
        let multicast = frame.first().is_some_and(|byte| byte & 1 == 1);
        !self.is_cut() && (multicast || frame.starts_with(&self.mac))
    }
}

/// Starts a switch, and returns a link and a socket for each address. It ends with the sockets.
pub(crate) fn start(macs: &[Mac]) -> io::Result<Vec<(Arc<Link>, UnixStream)>> {
    let mut ports = Vec::new();
    let mut inputs = Vec::new();
    for &mac in macs {
        let (ours, theirs) = UnixStream::pair()?;
        let (queue, queued) = mpsc::sync_channel(QUEUE_FRAMES);
        inputs.push(ours.try_clone()?);
        thread::spawn(move || deliver(&queued, ours));
        ports.push((Arc::new(Link { mac, cut: AtomicBool::new(false), queue }), theirs));
    }
    for (index, input) in inputs.into_iter().enumerate() {
        let mut others: Vec<_> = ports.iter().map(|(link, _)| Arc::clone(link)).collect();
        let source = others.remove(index);
        thread::spawn(move || forward(input, &source, &others));
    }
    Ok(ports)
}

fn forward(input: UnixStream, source: &Link, others: &[Arc<Link>]) {
    let mut input = BufReader::with_capacity(1 << 17, input);
    while let Ok(frame) = read_frame(&mut input) {
        for link in others.iter().filter(|link| !source.is_cut() && link.wants(&frame)) {
            let _dropped_if_full_or_dead = link.queue.try_send(frame.clone());
        }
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

    fn three_ports() -> [(Arc<Link>, UnixStream); 3] {
        let ports = start(&MACS).unwrap();
        for (_, socket) in &ports {
            socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        }
        ports.try_into().ok().unwrap()
    }

    #[test]
    fn a_frame_reaches_only_those_it_is_addressed_to() {
        let [(_, mut a), (_, mut b), (_, mut c)] = three_ports();
        write_frame(&mut a, &MACS[1]).unwrap();
        write_frame(&mut a, &BROADCAST).unwrap();
        assert_eq!(read_frame(&mut b).unwrap(), MACS[1]);
        assert_eq!(read_frame(&mut b).unwrap(), BROADCAST);
        assert_eq!(read_frame(&mut c).unwrap(), BROADCAST);
    }

    #[test]
    fn a_guest_that_reads_nothing_stalls_nobody() {
        let [(_, mut a), (_, _frozen), (_, mut c)] = three_ports();
        for _ in 0..4 * QUEUE_FRAMES {
            write_frame(&mut a, &MACS[1].repeat(100)).unwrap();
        }
        write_frame(&mut a, &MACS[2]).unwrap();
        assert_eq!(read_frame(&mut c).unwrap(), MACS[2]);
    }
}
