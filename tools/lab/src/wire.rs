//! What the lab and the agent in a guest say to each other, and the frames that carry it.

use std::io::{self, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The limit on a frame's length. It is far above any Ethernet frame or message, so a longer frame
/// means that the stream is garbled.
const MAX_FRAME_BYTES: u32 = 1 << 20;

/// Identifies a job, which is one command in one guest. The lab picks the number.
pub type JobId = u32;

/// A message from the lab to a guest's agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Run this shell command, and report on it under this id.
    Start(JobId, String),
    /// Send the signal of this number, if the job is still running.
    Signal(JobId, i32),
}

/// A message from a guest's agent to the lab. It is sent with the [`JobId`] that it is about.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// The job runs under this process id.
    Started(u32),
    /// The job wrote these bytes to standard output.
    Stdout(Vec<u8>),
    /// The job wrote these bytes to standard error.
    Stderr(Vec<u8>),
    /// The job has ended, and all its output has been sent.
    Ended(Exit),
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    /// The process exited with this status.
    Code(i32),
    /// The process was killed by the signal with this number.
    Signal(i32),
}

/// Sends one message.
pub fn send(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    write_frame(stream, &postcard::to_stdvec(message).map_err(io::Error::other)?)
}

/// Waits for one message.
pub fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    postcard::from_bytes(&read_frame(stream)?).map_err(io::Error::other)
}

/// Writes a big-endian length and the payload, which is also how QEMU frames Ethernet on a socket.
pub(crate) fn write_frame(stream: &mut impl Write, payload: &[u8]) -> io::Result<()> {
    let length = u32::try_from(payload.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), payload].concat())
}

pub(crate) fn read_frame(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_be_bytes(length);
    if length > MAX_FRAME_BYTES {
        return Err(io::Error::other(format!("a frame claims to hold {length} bytes")));
    }
    let mut payload = vec![0; length as usize];
    stream.read_exact(&mut payload)?;
    Ok(payload)
}
