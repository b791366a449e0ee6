//! A minimal HTTP endpoint that serves Prometheus metrics from a daemon's control thread.

use std::io;
use std::net::TcpListener;
use std::rc::Rc;
use std::time::Duration;

use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};
use prometheus::{TEXT_FORMAT, TextEncoder};
use swapmeet_host::{Address, PendingHandshakes};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

const MAX_REQUEST_BYTES: u64 = 8192;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// The `--metrics` flag.
#[derive(Clone, Debug, clap::Args)]
pub struct MetricsFlag {
    /// Serve Prometheus metrics here, as in 0.0.0.0:9464. They need no key
    #[arg(long, value_name = "ADDR")]
    metrics: Option<Address>,
}

/// The `--metrics` address could not be listened on.
#[derive(Debug, thiserror::Error)]
#[error("cannot serve metrics on {0}: {1}. Give each daemon's --metrics a port of its own")]
pub struct MetricsError(Address, io::Error);

/// The metrics that answer one scrape.
#[derive(Default)]
pub struct Page(Vec<MetricFamily>);

/// A metric's name and its help text.
pub type NameAndHelp = (&'static str, &'static str);
/// The label names and values that identify one time series of a metric.
pub type Labels<'a> = &'a [(&'a str, &'a str)];

impl MetricsFlag {
    /// If `--metrics` was given, starts a task that answers each scrape by calling `page`. Must be
    /// called inside a tokio `LocalSet`.
    pub fn serve(&self, page: impl AsyncFn() -> Page + 'static) -> Result<(), MetricsError> {
        self.serve_on(None, page).map(drop)
    }

    /// Like [`Self::serve`], but on the `inherited` listener if there is one. Returns a duplicate
    /// of the listener, for another program to inherit.
    pub fn serve_on(
        &self,
        inherited: Option<TcpListener>,
        page: impl AsyncFn() -> Page + 'static,
    ) -> Result<Option<TcpListener>, MetricsError> {
        let Some(address) = &self.metrics else { return Ok(None) };
        let (listener, duplicate) =
            listen(address, inherited).map_err(|it| MetricsError(address.clone(), it))?;
        let (page, mut pending_handshakes) = (Rc::new(page), PendingHandshakes::default());
        tokio::task::spawn_local(async move {
            loop {
                match (listener.accept().await, page.clone()) {
                    (Ok((stream, _)), page) => {
                        pending_handshakes
                            .hear(async move { drop(respond(stream, &*page).await) })
                            .await;
                    }
                    (Err(_), _) => tokio::time::sleep(PAUSE_AFTER_ERROR).await,
                }
            }
        });
        Ok(Some(duplicate))
    }
}

fn listen(
    address: &Address,
    inherited: Option<TcpListener>,
) -> io::Result<(tokio::net::TcpListener, TcpListener)> {
    let listener = inherited.map_or_else(|| TcpListener::bind(&*address.resolve()?), Ok)?;
    listener.set_nonblocking(true)?;
    log::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    Ok((listener.try_clone()?.try_into()?, listener))
}

async fn respond(mut stream: TcpStream, page: &impl AsyncFn() -> Page) -> io::Result<()> {
    let mut lines = BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
    let (status, body) = match Vec::from_iter(request.split([' ', '?']).take(2))[..] {
        ["GET", "/metrics"] => ("200 OK", page().await.to_text()?),
        _ => ("404 Not Found", "The metrics are at /metrics.\n".to_owned()),
    };
    let headers = format!("Content-Type: {TEXT_FORMAT}\r\nContent-Length: {}", body.len());
    let reply = format!("HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n{body}");
    stream.write_all(reply.as_bytes()).await
}

impl Page {
    /// The metrics in Prometheus's text format.
    pub fn to_text(&self) -> io::Result<String> {
        TextEncoder.encode_to_string(&self.0).map_err(io::Error::other)
    }

    /// Adds one value: a counter if the metric's name ends in `_total`, and otherwise a gauge.
    pub fn add(&mut self, name_and_help: NameAndHelp, labels: Labels<'_>, value: f64) {
        if name_and_help.0.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            self.metric(name_and_help, MetricType::COUNTER, labels, |it| it.set_counter(counter));
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            self.metric(name_and_help, MetricType::GAUGE, labels, |it| it.set_gauge(gauge));
        }
    }

    /// Adds a histogram of `count` durations that sum to `seconds`. `buckets` yields each upper
    /// bound in ascending order, with the number of durations in that bucket alone, not a running
    /// total.
    pub fn add_histogram(
        &mut self,
        name_and_help: NameAndHelp,
        labels: Labels<'_>,
        (count, seconds): (u64, f64),
        buckets: impl Iterator<Item = (Duration, u64)>,
    ) {
        let (mut histogram, mut below) = (Histogram::default(), 0);
        let bucket = |(bound, count): (Duration, u64)| {
            let mut bucket = Bucket::default();
            below += count;
            bucket.set_upper_bound(bound.as_secs_f64());
            bucket.set_cumulative_count(below);
            bucket
        };
        histogram.set_bucket(buckets.map(bucket).collect());
        histogram.set_sample_count(count);
        histogram.set_sample_sum(seconds);
        self.metric(name_and_help, MetricType::HISTOGRAM, labels, |it| it.set_histogram(histogram));
    }

    fn metric(
        &mut self,
        (name, help): NameAndHelp,
        kind: MetricType,
        labels: Labels<'_>,
        fill: impl FnOnce(&mut Metric),
    ) {
        let label = |&(name, value): &(&str, &str)| {
            let mut label = LabelPair::default();
            label.set_name(name.to_owned());
            label.set_value(value.to_owned());
            label
        };
        let mut metric = Metric::from_label(labels.iter().map(label).collect());
        fill(&mut metric);
        let index = self.0.iter().position(|family| family.name() == name).unwrap_or_else(|| {
            let mut family = MetricFamily::default();
            family.set_name(name.to_owned());
            family.set_help(help.to_owned());
            family.set_field_type(kind);
            self.0.push(family);
            self.0.len() - 1
        });
        self.0[index].mut_metric().push(metric);
    }
}
