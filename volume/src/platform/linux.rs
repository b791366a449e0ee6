//! The real platform: queues that wait on `epoll`, and connections by RDMA or TCP.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use crossbeam_channel::Sender;
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, StreamExt, TryFutureExt, stream};
use rustix::event::{PollFd, PollFlags, Timespec};
use swapmeet_host::{EventFd, allocations, harden};
use swapmeet_protocol::{Request, Route, Session, Ticket, VolumeId};
use swapmeet_queue::{
    Counters, Halter, Mailbox, Notice, PageFaults, Queue, QueueCore, WriteWindow,
};
use swapmeet_transport::{DeferredDrop, Dialed, Dialer};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::oneshot;

use super::{ControlEnds, Dialing, Platform, QueueHandle};
use crate::options::ServeOptions;

/// The host that this process runs on.
pub struct Linux;

struct Handle {
    dialer: Dialer,
    window: Option<WriteWindow>,
    mailbox: Mailbox,
    counters: Arc<[Counters; 2]>,
    teardown: Sender<Teardown>,
}

/// What is left of a closed connection, to be dropped, and a sender that is dropped afterwards to
/// signal that the connection is gone.
type Teardown = (Box<dyn Send>, oneshot::Sender<()>);

impl Platform for Linux {
    type Queue = Queue;

    fn make_queues(
        &self,
        volume: VolumeId,
        cores: Vec<QueueCore>,
        options: &ServeOptions,
    ) -> io::Result<(Vec<Queue>, ControlEnds)> {
        let halter = Halter::start(cores.iter().map(QueueCore::max_donors).sum())?;
        let (teardown, news) = (start_teardown_thread()?, EventFd::new()?);
        let faults = PageFaults::new(Instant::now());
        let queues = cores
            .into_iter()
            .map(|core| Queue::new(core, halter.clone(), news.clone(), faults.clone()));
        let queues = queues.collect::<io::Result<Vec<_>>>()?;
        let handle = |queue: &Queue| -> Box<dyn QueueHandle> {
            Box::new(Handle {
                dialer: Dialer::new(
                    volume,
                    queue.memory(),
                    options.transport,
                    options.traffic_class,
                ),
                window: queue.write_window(),
                mailbox: queue.mailbox(),
                counters: queue.counters(),
                teardown: teardown.clone(),
            })
        };
        let handles = queues.iter().map(handle).collect();
        // An eventfd reads like a pipe.
        let news = pipe::Receiver::from_owned_fd_unchecked(news.as_fd().try_clone_to_owned()?)?;
        let news = stream::unfold(news, async |mut news| {
            let _count = news.read(&mut [0; 8]).await;
            Some(((), news))
        });
        Ok((queues, ControlEnds { handles, news: news.boxed_local() }))
    }

    fn turn(&self, queue: &mut Queue) {
        queue.turn(true, |_, _| {});
    }

    fn run_in_background(
        &self,
        name: &str,
        queue: Queue,
        stop: oneshot::Receiver<()>,
        stopped: oneshot::Sender<()>,
    ) -> io::Result<()> {
        let run = move || {
            run_until_stopped(queue, stop);
            drop(stopped);
        };
        harden::spawn(name, run).map(drop)
    }
}

impl Handle {
    fn with_window(&self, dialed: Dialed) -> Dialed {
        let Some(window) = &self.window else { return dialed };
        Dialed { connection: window.apply(dialed.connection), ..dialed }
    }
}

impl QueueHandle for Handle {
    fn dial<'a>(&'a self, session: &'a mut Session, connect: Request) -> Dialing<'a> {
        let dialing =
            self.dialer.dial(session.route, async move || session.ask(connect.clone()).await);
        dialing.map_ok(|it| self.with_window(it)).boxed_local()
    }

    fn redial<'a>(&'a self, session: &'a mut Session, connect: Request) -> Dialing<'a> {
        let dialing =
            self.dialer.redial(session.route, async move || session.ask(connect.clone()).await);
        dialing.map_ok(|it| self.with_window(it)).boxed_local()
    }

    fn dial_rdma(&self, route: Route, ticket: Ticket) -> Dialing<'_> {
        self.dialer.dial_rdma(route, ticket).map_ok(|it| self.with_window(it)).boxed_local()
    }

    fn has_rdma_at(&self, local: SocketAddr) -> bool {
        self.dialer.has_device_at(local)
    }

    fn destroy(&self, halted: DeferredDrop) -> LocalBoxFuture<'_, ()> {
        let (done, is_done) = oneshot::channel();
        let _ = halted.map(|halted| self.teardown.send((halted, done)));
        is_done.map(drop).boxed_local()
    }

    fn send(&self, notice: Notice) {
        self.mailbox.send(notice);
    }

    fn wake(&self) {
        self.mailbox.wake();
    }

    fn waker(&self) -> Waker {
        Arc::new(self.mailbox.clone()).into()
    }

    fn counters(&self) -> &[Counters; 2] {
        &self.counters
    }
}

/// Starts the thread that frees halted connections. The thread starts in advance, because there may
/// be no memory for a thread once a connection has broken. Freeing is slow, so it is kept off the
/// halter thread, which failover waits for.
fn start_teardown_thread() -> io::Result<Sender<Teardown>> {
    let (sender, teardowns) = crossbeam_channel::unbounded::<Teardown>();
    // A tuple drops its fields in order, so the connection is gone before its sender.
    harden::spawn("teardown", || teardowns.into_iter().for_each(drop))?;
    Ok(sender)
}

fn run_until_stopped(mut queue: Queue, mut stop: oneshot::Receiver<()>) {
    let mut is_readable = true;
    // This test is outside `watch`, because finding the sender gone frees the channel.
    while stop.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
        allocations::watch(|| {
            let pause = Timespec::try_from(queue.turn(is_readable, |_, _| {})).unwrap_or_default();
            let mut queue_fd = [PollFd::new(&queue, PollFlags::IN)];
            is_readable = rustix::event::poll(&mut queue_fd, Some(&pause)) != Ok(0);
        });
    }
}
