//! The control channel admits the pool's members and nobody else.

use crate::limits::MAX_MESSAGE_BYTES;
use crate::{
    Caller, Channel, ChannelError, Greeting, Key, Keyring, Name, Pass, Reply, Request, Token,
    Version, VolumeId,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

type HandshakeResult = Result<Channel<DuplexStream>, ChannelError>;

const PIPE_BYTES: usize = 1 << 17;

async fn accept(stream: DuplexStream, key: &Key) -> HandshakeResult {
    match Caller::accept(stream, &key.clone().into()).await? {
        Caller::Control(channel) => Ok(*channel),
        Caller::Data(..) => panic!("it was taken for a data connection"),
    }
}

async fn handshake(ours: &Key, theirs: &Key) -> (HandshakeResult, HandshakeResult) {
    let (near, far) = duplex(PIPE_BYTES);
    tokio::join!(Channel::connect(near, ours), accept(far, theirs))
}

/// Runs the accepting side against a peer that sends `bytes` and then closes its end.
async fn accept_from(bytes: &[u8], key: &Key) -> HandshakeResult {
    let (mut near, far) = duplex(PIPE_BYTES);
    near.write_all(bytes).await?;
    near.shutdown().await?;
    accept(far, key).await
}

#[tokio::test]
async fn holders_of_one_key_exchange_messages() {
    let key = Key::random();
    let (near, far) = handshake(&key, &key).await;
    let (mut near, mut far) = (near.unwrap(), far.unwrap());
    let request = Request::Release(VolumeId::random());
    near.send(&request).await.unwrap();
    assert_eq!(far.receive::<Request>().await.unwrap(), request);
    far.send(&Reply::Done).await.unwrap();
    assert_eq!(near.receive::<Reply>().await.unwrap(), Reply::Done);
}

#[tokio::test]
async fn a_message_may_span_frames_up_to_its_limit() {
    let (near, far) = handshake(&Key::NONE, &Key::NONE).await;
    let (mut near, mut far) = (near.unwrap(), far.unwrap());
    // These sizes lie around frame boundaries: a long vector's length prefix takes three bytes, and
    // a full frame holds 65519. The first message also carries the version announcement.
    for bytes in [1, 65_515, 65_516, 65_517, 2 * 65_519 - 3, MAX_MESSAGE_BYTES - 3] {
        let message = vec![7u8; bytes];
        let (sent, received) = tokio::join!(near.send(&message), far.receive::<Vec<u8>>());
        assert!(sent.is_ok() && received.unwrap() == message, "{bytes} bytes");
    }
    let too_long = vec![0u8; MAX_MESSAGE_BYTES];
    assert!(matches!(near.send(&too_long).await, Err(ChannelError::Malformed)));
    let frame = vec![0; super::FULL_FRAME_BYTES];
    let flood = async {
        for _ in 0..=MAX_MESSAGE_BYTES / frame.len() {
            near.send_frame(&frame).await.unwrap();
        }
        near.send_frame(&[]).await.unwrap();
    };
    let ((), received) = tokio::join!(flood, far.receive::<u8>());
    assert!(matches!(received, Err(ChannelError::Malformed)));
}

#[tokio::test]
async fn the_first_message_agrees_on_the_newest_version_that_both_speak() {
    for (announcement, agreed) in
        [(&[][..], Version::FIRST), (&[2], Version(2)), (&[9, 1, 2, 3], Version::NEWEST)]
    {
        let (near, far) = handshake(&Key::NONE, &Key::NONE).await;
        let (mut near, mut far) = (near.unwrap(), far.unwrap());
        for frame in [[&[0], announcement].concat(), vec![0]] {
            near.send_frame(&frame).await.unwrap();
            assert_eq!(far.receive::<Request>().await.unwrap(), Request::Describe);
            assert_eq!(far.version(), agreed);
        }
        far.send(&Reply::Done).await.unwrap();
        assert_eq!(near.receive_frame(9).await.unwrap(), [1, 5, 0]);
    }
}

#[tokio::test]
async fn a_data_connection_shows_its_pass_in_any_version_that_the_donor_speaks() {
    for version in [1, 2, 3, 4, 5].map(Version) {
        let pass = Pass { version, volume: VolumeId([1; 16]), token: Token([2; 16]) };
        let bytes = [&b"swapdata"[..], &version.0.to_be_bytes(), &[1; 16], &[2; 16]].concat();
        assert_eq!(pass.to_bytes(), bytes);
        let (mut near, far) = duplex(PIPE_BYTES);
        near.write_all(&bytes).await.unwrap();
        let caller = Caller::accept(far, &Key::NONE.into()).await;
        assert_eq!(
            matches!(caller, Ok(Caller::Data(_, shown)) if shown == pass),
            version <= Version::NEWEST
        );
    }
}

#[tokio::test]
async fn a_donor_admits_each_of_its_keys_and_knows_who_has_used_which() {
    let keys = Keyring::from(Key::random()).with_added(Key::random()).unwrap();
    for key in keys.iter() {
        let (near, far) = duplex(PIPE_BYTES);
        let (near, far) = tokio::join!(Channel::connect(near, key), Caller::accept(far, &keys));
        let (Ok(mut near), Ok(Caller::Control(mut far))) = (near, far) else { panic!("refused") };
        near.greeting = Some(Greeting::new(Name::lossy("node7"), &keys));
        near.send(&Request::Describe).await.unwrap();
        far.receive::<Request>().await.unwrap();
        assert_eq!((far.key(), far.peer_greeting()), (key.fingerprint(), near.greeting.as_ref()));
    }
}

#[tokio::test]
async fn both_ends_learn_that_their_keys_differ() {
    let (near, far) = handshake(&Key::random(), &Key::random()).await;
    assert!(matches!(near, Err(ChannelError::WrongKey)));
    assert!(matches!(far, Err(ChannelError::WrongKey)));
}

#[tokio::test]
async fn another_version_is_refused_and_both_are_named() {
    let error = accept_from(b"swapmeet\x00\x63", &Key::NONE).await.err().unwrap();
    assert_eq!(
        error.to_string(),
        "it speaks protocol version 99, and this program speaks from version 1 to 5"
    );
}

#[tokio::test]
async fn a_replayed_handshake_is_not_admitted() {
    let key = Key::random();
    let (near, mut tap) = duplex(PIPE_BYTES);
    let record = async move {
        let mut opening = [0; 10 + 2 + 48];
        tap.write_all(b"swapmeet\x00\x01").await.unwrap();
        tap.read_exact(&mut opening).await.unwrap();
        opening
    };
    let (_, opening) = tokio::join!(Channel::connect(near, &key), record);
    let replay = [&opening[..], &[0, 16], &[0; 16]].concat();
    assert!(matches!(accept_from(&replay, &key).await, Err(ChannelError::Malformed)));
}

#[tokio::test]
async fn garbage_is_never_admitted() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let opening = b"swapmeet\x00\x01\x00\x30";
        let mut bytes = opening[..rng.usize(..=opening.len())].to_vec();
        bytes.extend((0..rng.usize(..200)).map(|_| rng.u8(..)));
        assert!(accept_from(&bytes, &Key::NONE).await.is_err());
    }
}
