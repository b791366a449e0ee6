//! The control channel: versioned, authenticated by the pool's key, and encrypted.
//!
//! Each side first sends `swapmeet` and its protocol version in the clear, so that a mismatch can
//! be named. All the rest is frames: a big-endian `u16` length, which caps every message at 64 KiB,
//! and that many bytes of Noise.

use std::io;
use std::sync::LazyLock;

use serde::Serialize;
use serde::de::DeserializeOwned;
use snow::{HandshakeState, TransportState};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::Key;
use crate::limits::PROTOCOL_VERSION;

const MAGIC: [u8; 8] = *b"swapmeet";
static PREAMBLE: LazyLock<Vec<u8>> =
    LazyLock::new(|| [&MAGIC[..], &PROTOCOL_VERSION.to_be_bytes()].concat());
const NOISE: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
const TAG_BYTES: usize = 16;
/// An ephemeral key and a tag. Nobody gets to send more before showing the key.
const HANDSHAKE_BYTES: usize = 32 + TAG_BYTES;

/// A connection whose other end has shown the pool's key.
pub struct Channel<S> {
    stream: S,
    noise: TransportState,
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
    /// The other end is another release.
    #[error("it speaks protocol version {0}, and this program speaks version {PROTOCOL_VERSION}")]
    Version(u16),
    /// The other end belongs to another pool.
    #[error("it has a different key")]
    WrongKey,
    /// A frame was too long, was tampered with, or made no sense.
    #[error("a control message was malformed or longer than 64 KiB")]
    Malformed,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Channel<S> {
    /// Shakes hands as the side that connected.
    pub async fn connect(mut stream: S, key: &Key) -> Result<Self, ChannelError> {
        stream.write_all(&PREAMBLE).await?;
        expect_version(read_preamble(&mut stream).await?)?;
        let mut noise = handshake(key)?.build_initiator()?;
        write_handshake(&mut stream, &mut noise).await?;
        read_handshake(&mut stream, &mut noise).await?;
        let mut channel = Self { stream, noise: noise.into_transport_mode()? };
        channel.send(&()).await?;
        Ok(channel)
    }

    /// Shakes hands as the side that listened.
    pub async fn accept(mut stream: S, key: &Key) -> Result<Self, ChannelError> {
        let version = read_preamble(&mut stream).await?;
        stream.write_all(&PREAMBLE).await?;
        expect_version(version)?;
        let mut noise = handshake(key)?.build_responder()?;
        if let Err(error) = read_handshake(&mut stream, &mut noise).await {
            // An empty frame tells a wrong key from a dropped connection.
            let _ = write_frame(&mut stream, &[]).await;
            return Err(error);
        }
        write_handshake(&mut stream, &mut noise).await?;
        let mut channel = Self { stream, noise: noise.into_transport_mode()? };
        // The first handshake message can be replayed. Only this empty one proves the key.
        channel.receive_at_most::<()>(TAG_BYTES).await?;
        Ok(channel)
    }

    /// Sends one message.
    pub async fn send(&mut self, message: &impl Serialize) -> Result<(), ChannelError> {
        let plain = postcard::to_stdvec(message)?;
        let mut sealed = vec![0; plain.len() + TAG_BYTES];
        self.noise.write_message(&plain, &mut sealed)?;
        write_frame(&mut self.stream, &sealed).await
    }

    /// Waits for one message. If this is cancelled, the channel is of no further use.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, ChannelError> {
        self.receive_at_most(u16::MAX.into()).await
    }

    /// The connection underneath.
    pub fn stream(&self) -> &S {
        &self.stream
    }

    async fn receive_at_most<T: DeserializeOwned>(
        &mut self,
        max_bytes: usize,
    ) -> Result<T, ChannelError> {
        let sealed = read_frame(&mut self.stream, max_bytes).await?;
        let mut plain = vec![0; sealed.len()];
        let bytes = self.noise.read_message(&sealed, &mut plain)?;
        Ok(postcard::from_bytes(&plain[..bytes])?)
    }
}

async fn read_preamble(stream: &mut (impl AsyncRead + Unpin)) -> Result<u16, ChannelError> {
    let mut magic = [0; MAGIC.len()];
    stream.read_exact(&mut magic).await?;
    if magic != MAGIC {
        return Err(ChannelError::NotSwapmeet);
    }
    Ok(stream.read_u16().await?)
}

fn expect_version(theirs: u16) -> Result<(), ChannelError> {
    if theirs == PROTOCOL_VERSION { Ok(()) } else { Err(ChannelError::Version(theirs)) }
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
