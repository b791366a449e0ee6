//! The control channel: versioned, authenticated by the pool's key, and encrypted.
//!
//! ```text
//! connecting side                          accepting side (a donor)
//!   "swapmeet", framing version 1   --->                              in the clear
//!                                   <---   "swapmeet", version 1      in the clear
//!   Noise handshake message         --->
//!                                   <---   Noise handshake message
//!   empty encrypted frame           --->                              proves the key
//!   messages                        <-->   messages
//! ```
//!
//! After the preamble, everything is sent in frames: a big-endian `u16` length, and that many bytes
//! of Noise. A message ends with its first frame that is not full. A [`Channel`] exists only once
//! the handshake has succeeded, so no message is decoded from a peer that lacks the key.
//!
//! Each side appends its newest [`Version`] to its first message. A program of version 1 ignores
//! whatever follows a message, so agreeing takes no second connection. The announcement is
//! encrypted, so nobody on the network can force an older version. From version 5, a [`Greeting`]
//! follows it.
//!
//! TCP data connections use the same port. A data connection starts with `swapdata` and a [`Pass`],
//! and is then handed to the transport crate.

#[cfg(test)]
mod tests;

use std::io;
use std::sync::LazyLock;

use serde::Serialize;
use serde::de::DeserializeOwned;
use snow::{HandshakeState, TransportState};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::limits::{MAX_KEYS, MAX_MESSAGE_BYTES};
use crate::{Bytes, Fingerprint, Greeting, Key, Keyring, Token, Version, VolumeId};

const CONTROL_MAGIC: [u8; 8] = *b"swapmeet";
const DATA_MAGIC: [u8; 8] = *b"swapdata";
/// The version in the preamble. This number can never change, because programs of protocol version
/// 1 refuse any other.
const FRAMING_VERSION: u16 = 1;
static PREAMBLE: LazyLock<Vec<u8>> =
    LazyLock::new(|| [&CONTROL_MAGIC[..], &FRAMING_VERSION.to_be_bytes()].concat());
const NOISE: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
/// The size of the authentication tag that Noise adds to each frame.
const TAG_BYTES: usize = 16;
/// The plaintext in a full frame, the length-prefixed unit in which messages are sent. A shorter
/// frame ends its message.
const FULL_FRAME_BYTES: usize = u16::MAX as usize - TAG_BYTES;
/// The size of a handshake message: an ephemeral key and a tag. A peer may send no longer frame
/// until it has proved that it has the pool's key.
const HANDSHAKE_BYTES: usize = 32 + TAG_BYTES;

/// An encrypted connection whose other end has proved that it has the pool's key.
pub struct Channel<S> {
    stream: S,
    noise: TransportState,
    /// True once this end has sent its first message, which carries its newest version.
    has_announced: bool,
    /// The other end's newest version, once its first message has come.
    peer_version: Option<Version>,
    /// The key with which the channel was made.
    key: Fingerprint,
    /// What to say about this end with its first message.
    pub greeting: Option<Greeting>,
    peer_greeting: Option<Greeting>,
}

/// An incoming connection on a donor's port, classified by its first bytes.
pub enum Caller<S> {
    /// A control channel, from a peer that has proved that it has the pool's key.
    Control(Box<Channel<S>>),
    /// A TCP data connection. The token in its [`Pass`] has not been checked yet.
    Data(S, Pass),
}

/// The credentials that a TCP data connection sends first, to be admitted by a donor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pass {
    /// The data connection's protocol version: the one agreed on the control channel that issued
    /// its [`Ticket`](crate::Ticket).
    pub version: Version,
    /// The volume whose slabs the connection will read and write.
    pub volume: VolumeId,
    /// The one-time token from a [`Ticket`](crate::Ticket) for that volume.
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
    #[error(
        "it speaks protocol version {0}, and this program speaks from version 1 to {newest}",
        newest = Version::NEWEST
    )]
    Version(u16),
    /// The other end belongs to another pool.
    #[error("it has a different key")]
    WrongKey,
    /// A frame or message was too long, was tampered with, or could not be decoded.
    #[error("a control message was malformed or longer than {}", Bytes(MAX_MESSAGE_BYTES as u64))]
    Malformed,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Caller<S> {
    /// Reads the start of an incoming connection: the whole handshake of a control channel, or the
    /// credentials ([`Pass`]) of a data connection.
    pub async fn accept(mut stream: S, keys: &Keyring) -> Result<Self, ChannelError> {
        match read_array(&mut stream).await? {
            CONTROL_MAGIC => Ok(Self::Control(Channel::accept(stream, keys).await?.into())),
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
    /// Encodes these credentials as the first bytes of a data connection.
    pub fn to_bytes(self) -> Vec<u8> {
        [&DATA_MAGIC[..], &self.version.0.to_be_bytes(), &self.volume.0, &self.token.0].concat()
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Channel<S> {
    /// Runs the handshake as the side that opened the connection.
    pub async fn connect(mut stream: S, key: &Key) -> Result<Self, ChannelError> {
        stream.write_all(&PREAMBLE).await?;
        if read_array(&mut stream).await? != CONTROL_MAGIC {
            return Err(ChannelError::NotSwapmeet);
        }
        check_framing(stream.read_u16().await?)?;
        let mut noise = handshake(key)?.build_initiator()?;
        write_handshake(&mut stream, &mut noise).await?;
        let answer = read_frame(&mut stream, HANDSHAKE_BYTES).await?;
        noise.read_message(&answer, &mut []).map_err(|_| ChannelError::WrongKey)?;
        let mut channel = Self::new(stream, noise, key)?;
        channel.send_frame(&[]).await?;
        Ok(channel)
    }

    async fn accept(mut stream: S, keys: &Keyring) -> Result<Self, ChannelError> {
        let version = stream.read_u16().await?;
        stream.write_all(&PREAMBLE).await?;
        check_framing(version)?;
        let opening = read_frame(&mut stream, HANDSHAKE_BYTES).await?;
        let try_key = |key| {
            let mut noise = handshake(key).ok()?.build_responder().ok()?;
            noise.read_message(&opening, &mut []).is_ok().then_some((noise, key))
        };
        let Some((mut noise, key)) = keys.iter().find_map(try_key) else {
            // Send an empty frame, so that the peer can tell a wrong key from a dropped connection.
            let _ = write_frame(&mut stream, &[]).await;
            return Err(ChannelError::WrongKey);
        };
        write_handshake(&mut stream, &mut noise).await?;
        let mut channel = Self::new(stream, noise, key)?;
        // The first handshake message could be a replay. Only this empty frame, encrypted with the
        // new session's keys, proves that the peer has the pool's key.
        channel.receive_frame(0).await?;
        Ok(channel)
    }

    fn new(stream: S, noise: HandshakeState, key: &Key) -> Result<Self, ChannelError> {
        let noise = noise.into_transport_mode()?;
        let (peer_version, greeting, peer_greeting) = Default::default();
        let key = key.fingerprint();
        Ok(Self { stream, noise, has_announced: false, peer_version, key, greeting, peer_greeting })
    }

    /// The key with which this channel was made.
    pub fn key(&self) -> Fingerprint {
        self.key
    }

    /// What the other end has said about itself, once a message has been received.
    pub fn peer_greeting(&self) -> Option<&Greeting> {
        self.peer_greeting.as_ref()
    }

    /// The newest protocol version that both ends speak, or version 1 until a message has been
    /// received.
    pub fn version(&self) -> Version {
        self.peer_version.unwrap_or_default().agreed()
    }

    /// Sends one message.
    pub async fn send(&mut self, message: &impl Serialize) -> Result<(), ChannelError> {
        let plain = match std::mem::replace(&mut self.has_announced, true) {
            false => postcard::to_stdvec(&(message, Version::NEWEST, &self.greeting)),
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

    /// Waits for one message. Not cancel-safe: if the future is dropped, part of a message may be
    /// lost, and the channel must not be used again.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, ChannelError> {
        let mut plain = Vec::new();
        loop {
            let frame = self.receive_frame(MAX_MESSAGE_BYTES - plain.len()).await?;
            plain.extend_from_slice(&frame);
            if frame.len() < FULL_FRAME_BYTES {
                let (message, rest) = postcard::take_from_bytes(&plain)?;
                if self.peer_version.is_none() {
                    let (version, rest) = postcard::take_from_bytes(rest).unwrap_or_default();
                    let greeting: Option<Greeting> = postcard::from_bytes(rest).unwrap_or_default();
                    self.peer_version = Some(version);
                    self.peer_greeting = greeting.filter(|it| it.keys.len() <= MAX_KEYS);
                }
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
