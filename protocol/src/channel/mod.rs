//! The control channel: versioned, authenticated by the pool's key, and encrypted.
//!
//! Each side first sends `swapmeet` and the version of this framing, which is 1, in the clear. All
//! the rest is frames: a big-endian `u16` length, and that many bytes of Noise. A message ends with
//! its first frame that is not full.
//!
//! Each side appends its newest [`Version`] to its first message. A program of version 1 ignores
//! whatever follows a message, so agreeing takes no second connection, and since the announcement is
//! encrypted, nobody on the way can force an older version.
//!
//! A TCP data connection comes to the same port. It starts with `swapdata` and a [`Pass`], and is
//! the transport's from then on.

#[cfg(test)]
mod tests;

use std::io;
use std::sync::LazyLock;

use serde::Serialize;
use serde::de::DeserializeOwned;
use snow::{HandshakeState, TransportState};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::limits::MAX_MESSAGE_BYTES;
use crate::{Bytes, Key, Token, Version, VolumeId};

const CONTROL_MAGIC: [u8; 8] = *b"swapmeet";
const DATA_MAGIC: [u8; 8] = *b"swapdata";
/// It can never change, because programs of version 1 refuse any other.
const FRAMING_VERSION: u16 = 1;
static PREAMBLE: LazyLock<Vec<u8>> =
    LazyLock::new(|| [&CONTROL_MAGIC[..], &FRAMING_VERSION.to_be_bytes()].concat());
const NOISE: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
const TAG_BYTES: usize = 16;
const FULL_FRAME_BYTES: usize = u16::MAX as usize - TAG_BYTES;
/// An ephemeral key and a tag. Nobody gets to send more before showing the key.
const HANDSHAKE_BYTES: usize = 32 + TAG_BYTES;

/// A connection whose other end has shown the pool's key.
pub struct Channel<S> {
    stream: S,
    noise: TransportState,
    has_announced: bool,
    /// The other end's newest version, once its first message has come.
    peer_version: Option<Version>,
}

/// What has connected to a donor's port.
pub enum Caller<S> {
    /// A holder of the key.
    Control(Channel<S>),
    /// Somebody who wants to read and write, and whose pass has yet to be checked.
    Data(S, Pass),
}

/// What a TCP data connection shows to be let in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pass {
    /// The version that the connection is in: the one that the ticket's channel has agreed on.
    pub version: Version,
    /// The volume whose slabs it wants.
    pub volume: VolumeId,
    /// From a ticket for that volume.
    pub token: Token,
}

/// Why a channel could not be made, or has ended.
#[derive(Debug, thiserror::Error)]
pub enum ChannelError {
    /// The other end went away.
    #[error("it closed the connection")]
    Closed,
    /// The connection failed.
    #[error(transparent)]
    Io(io::Error),
    /// The other end is some other program.
    #[error("it does not speak swapmeet's protocol")]
    NotSwapmeet,
    /// The other end insists on a version that this release does not know.
    #[error("it speaks protocol version {0}, and this program speaks from version 1 to {newest}", newest = Version::NEWEST)]
    Version(u16),
    /// The other end belongs to another pool.
    #[error("it has a different key")]
    WrongKey,
    /// A frame was too long, was tampered with, or made no sense.
    #[error("a control message was malformed or longer than {}", Bytes(MAX_MESSAGE_BYTES as u64))]
    Malformed,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Caller<S> {
    /// Hears out whoever has connected.
    pub async fn accept(mut stream: S, key: &Key) -> Result<Self, ChannelError> {
        match read_array(&mut stream).await? {
            CONTROL_MAGIC => Channel::accept(stream, key).await.map(Self::Control),
            DATA_MAGIC => {
                let version = Version(stream.read_u16().await?);
                if !version.is_known() {
                    return Err(ChannelError::Version(version.0));
                }
                let volume = VolumeId(read_array(&mut stream).await?);
                let token = Token(read_array(&mut stream).await?);
                Ok(Self::Data(stream, Pass { version, volume, token }))
            }
            _ => Err(ChannelError::NotSwapmeet),
        }
    }
}

impl Pass {
    /// The first bytes of a data connection.
    pub fn to_bytes(self) -> Vec<u8> {
        [&DATA_MAGIC[..], &self.version.0.to_be_bytes(), &self.volume.0, &self.token.0].concat()
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Channel<S> {
    /// Shakes hands as the side that connected.
    pub async fn connect(mut stream: S, key: &Key) -> Result<Self, ChannelError> {
        stream.write_all(&PREAMBLE).await?;
        if read_array(&mut stream).await? != CONTROL_MAGIC {
            return Err(ChannelError::NotSwapmeet);
        }
        check_framing(stream.read_u16().await?)?;
        let mut noise = handshake(key)?.build_initiator()?;
        write_handshake(&mut stream, &mut noise).await?;
        read_handshake(&mut stream, &mut noise).await?;
        let mut channel = Self::new(stream, noise)?;
        channel.send_frame(&[]).await?;
        Ok(channel)
    }

    async fn accept(mut stream: S, key: &Key) -> Result<Self, ChannelError> {
        let version = stream.read_u16().await?;
        stream.write_all(&PREAMBLE).await?;
        check_framing(version)?;
        let mut noise = handshake(key)?.build_responder()?;
        if let Err(error) = read_handshake(&mut stream, &mut noise).await {
            // An empty frame tells a wrong key from a dropped connection.
            let _ = write_frame(&mut stream, &[]).await;
            return Err(error);
        }
        write_handshake(&mut stream, &mut noise).await?;
        let mut channel = Self::new(stream, noise)?;
        // The first handshake message can be replayed. Only this empty one proves the key.
        channel.receive_frame(0).await?;
        Ok(channel)
    }

    fn new(stream: S, noise: HandshakeState) -> Result<Self, ChannelError> {
        let noise = noise.into_transport_mode()?;
        Ok(Self { stream, noise, has_announced: false, peer_version: None })
    }

    /// The newest version that both ends speak. It is 1 until a message has been received.
    pub fn version(&self) -> Version {
        self.peer_version.unwrap_or_default().agreed()
    }

    /// Sends one message.
    pub async fn send(&mut self, message: &impl Serialize) -> Result<(), ChannelError> {
        let plain = match std::mem::replace(&mut self.has_announced, true) {
            false => postcard::to_stdvec(&(message, Version::NEWEST)),
            true => postcard::to_stdvec(message),
        }?;
        if plain.len() > MAX_MESSAGE_BYTES {
            return Err(ChannelError::Malformed);
        }
        let mut frames = plain.chunks_exact(FULL_FRAME_BYTES);
        for frame in &mut frames {
            self.send_frame(frame).await?;
        }
        self.send_frame(frames.remainder()).await
    }

    /// Waits for one message. If this is cancelled, the channel is of no further use.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, ChannelError> {
        let mut plain = Vec::new();
        loop {
            let frame = self.receive_frame(MAX_MESSAGE_BYTES - plain.len()).await?;
            plain.extend_from_slice(&frame);
            if frame.len() < FULL_FRAME_BYTES {
                let (message, rest) = postcard::take_from_bytes(&plain)?;
                self.peer_version
                    .get_or_insert_with(|| postcard::from_bytes(rest).unwrap_or_default());
                return Ok(message);
            }
        }
    }

    async fn send_frame(&mut self, plain: &[u8]) -> Result<(), ChannelError> {
        let mut sealed = vec![0; plain.len() + TAG_BYTES];
        self.noise.write_message(plain, &mut sealed)?;
        write_frame(&mut self.stream, &sealed).await
    }

    async fn receive_frame(&mut self, max_bytes: usize) -> Result<Vec<u8>, ChannelError> {
        let sealed = read_frame(&mut self.stream, max_bytes + TAG_BYTES).await?;
        let mut plain = vec![0; sealed.len()];
        let bytes = self.noise.read_message(&sealed, &mut plain)?;
        plain.truncate(bytes);
        Ok(plain)
    }
}

async fn read_array<const N: usize>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

fn check_framing(theirs: u16) -> Result<(), ChannelError> {
    if theirs == FRAMING_VERSION { Ok(()) } else { Err(ChannelError::Version(theirs)) }
}

fn handshake(key: &Key) -> Result<snow::Builder<'_>, snow::Error> {
    snow::Builder::new(NOISE.parse()?).prologue(&PREAMBLE)?.psk(0, key.as_bytes())
}

async fn write_handshake(
    stream: &mut (impl AsyncWrite + Unpin),
    noise: &mut HandshakeState,
) -> Result<(), ChannelError> {
    let mut message = [0; HANDSHAKE_BYTES];
    noise.write_message(&[], &mut message)?;
    write_frame(stream, &message).await
}

async fn read_handshake(
    stream: &mut (impl AsyncRead + Unpin),
    noise: &mut HandshakeState,
) -> Result<(), ChannelError> {
    let message = read_frame(stream, HANDSHAKE_BYTES).await?;
    noise.read_message(&message, &mut []).map(drop).map_err(|_| ChannelError::WrongKey)
}

async fn write_frame(
    stream: &mut (impl AsyncWrite + Unpin),
    body: &[u8],
) -> Result<(), ChannelError> {
    let bytes = u16::try_from(body.len()).map_err(|_| ChannelError::Malformed)?;
    Ok(stream.write_all(&[&bytes.to_be_bytes(), body].concat()).await?)
}

async fn read_frame(
    stream: &mut (impl AsyncRead + Unpin),
    max_bytes: usize,
) -> Result<Vec<u8>, ChannelError> {
    let bytes = stream.read_u16().await?.into();
    if bytes > max_bytes {
        return Err(ChannelError::Malformed);
    }
    let mut body = vec![0; bytes];
    stream.read_exact(&mut body).await?;
    Ok(body)
}

impl From<io::Error> for ChannelError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Closed } else { Self::Io(error) }
    }
}

impl From<snow::Error> for ChannelError {
    fn from(_: snow::Error) -> Self {
        Self::Malformed
    }
}

impl From<postcard::Error> for ChannelError {
    fn from(_: postcard::Error) -> Self {
        Self::Malformed
    }
}
