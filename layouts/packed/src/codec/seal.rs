//! Encrypts and authenticates objects in place.

use ring::aead::{AES_256_GCM, Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, Tag, UnboundKey};

/// An authenticated cipher. The state file stores these numbers, so they never change. Each cipher
/// works on every CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// ChaCha20-Poly1305 (RFC 8439).
    ChaCha20Poly1305 = 1,
    /// AES-256-GCM (NIST SP 800-38D).
    Aes256Gcm = 2,
}

impl Algorithm {
    /// The inverse of `algorithm as u64`.
    pub fn from_number(number: u64) -> Option<Self> {
        [Self::ChaCha20Poly1305, Self::Aes256Gcm].into_iter().find(|&it| it as u64 == number)
    }

    /// AES-256-GCM if this CPU has instructions for it, and otherwise ChaCha20-Poly1305.
    pub fn fastest_here() -> Self {
        let has_aes_gcm = cfg_select! {
            target_arch = "x86_64" => {
                is_x86_feature_detected!("aes") && is_x86_feature_detected!("pclmulqdq")
            }
            // On AArch64 this feature includes carry-less multiplication.
            target_arch = "aarch64" => { std::arch::is_aarch64_feature_detected!("aes") }
            _ => { false }
        };
        if has_aes_gcm { Self::Aes256Gcm } else { Self::ChaCha20Poly1305 }
    }
}

/// An [`Algorithm`] with its key. Threads may share one.
pub struct Cipher(LessSafeKey);

impl Cipher {
    /// The length of the authentication tag that ends each sealed body.
    pub const TAG_BYTES: usize = 16;

    /// Expands `key` for `algorithm`.
    pub fn new(algorithm: Algorithm, key: &[u8; 32]) -> Self {
        let algorithm = match algorithm {
            Algorithm::ChaCha20Poly1305 => &CHACHA20_POLY1305,
            Algorithm::Aes256Gcm => &AES_256_GCM,
        };
        let key = UnboundKey::new(algorithm, key).expect("both algorithms take 32-byte keys");
        Self(LessSafeKey::new(key))
    }

    /// Encrypts all of `body` but its last [`Cipher::TAG_BYTES`], which receive the tag. The tag
    /// also covers `associated`.
    ///
    /// A nonce must never seal two different messages under one key, because that reveals their
    /// XOR and lets whoever sees both forge tags.
    ///
    /// # Panics
    ///
    /// If `body` has no room for the tag.
    pub fn seal(&self, nonce: [u8; 12], associated: &[u8], body: &mut [u8]) {
        let (text, tag) = body
            .split_last_chunk_mut::<{ Self::TAG_BYTES }>()
            .expect("the body has room for a tag");
        let nonce = Nonce::assume_unique_for_key(nonce);
        let sealed = self.0.seal_in_place_separate_tag(nonce, Aad::from(associated), text);
        tag.copy_from_slice(sealed.expect("an object is far shorter than 64 GiB").as_ref());
    }

    /// Undoes [`Cipher::seal`]. Returns `None`, and may have overwritten `body`, unless the key,
    /// the nonce, `associated` and `body` are all as they were after sealing.
    pub fn open(&self, nonce: [u8; 12], associated: &[u8], body: &mut [u8]) -> Option<()> {
        let (text, tag) = body.split_last_chunk_mut::<{ Self::TAG_BYTES }>()?;
        let (nonce, tag) = (Nonce::assume_unique_for_key(nonce), Tag::from(*tag));
        self.0.open_in_place_separate_tag(nonce, Aad::from(associated), tag, text, 0..).ok()?;
        Some(())
    }
}
