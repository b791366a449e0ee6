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

#[cfg(test)]
mod tests {
    use super::*;

    const ALGORITHMS: [Algorithm; 2] = [Algorithm::ChaCha20Poly1305, Algorithm::Aes256Gcm];

    /// All but `text` are in hexadecimal.
    fn check_vector(
        algorithm: Algorithm,
        [key, nonce, associated, sealed]: [&str; 4],
        text: &[u8],
    ) {
        let bytes = |digits| hex::decode(digits).unwrap();
        let cipher = Cipher::new(algorithm, &bytes(key).try_into().unwrap());
        let nonce = bytes(nonce).try_into().unwrap();
        let mut body = [text, &[0; Cipher::TAG_BYTES]].concat();
        cipher.seal(nonce, &bytes(associated), &mut body);
        assert_eq!(hex::encode(&body), sealed);
        assert_eq!(cipher.open(nonce, &bytes(associated), &mut body), Some(()));
        assert_eq!(&body[..text.len()], text);
    }

    #[test]
    fn algorithms_keep_their_numbers() {
        assert_eq!([1, 2].map(Algorithm::from_number), ALGORITHMS.map(Some));
        assert_eq!([0, 3].map(Algorithm::from_number), [None; 2]);
    }

    #[test]
    fn chacha20_poly1305_matches_section_2_8_2_of_rfc_8439() {
        let key = "808182838485868788898a8b8c8d8e8f909192939495969798999a9b9c9d9e9f";
        let text = b"Ladies and Gentlemen of the class of '99: If I could offer you only one tip \
                     for the future, sunscreen would be it.";
        let sealed = "d31a8d34648e60db7b86afbc53ef7ec2a4aded51296e08fea9e2b5a736ee62d6\
                      3dbea45e8ca9671282fafb69da92728b1a71de0a9e060b2905d6a5b67ecd3b36\
                      92ddbd7f2d778b8c9803aee328091b58fab324e4fad675945585808b4831d7bc\
                      3ff4def08e4b7a9de576d26586cec64b6116\
                      1ae10b594f09e26a7e902ecbd0600691";
        let vector = [key, "070000004041424344454647", "50515253c0c1c2c3c4c5c6c7", sealed];
        check_vector(Algorithm::ChaCha20Poly1305, vector, text);
    }

    #[test]
    fn aes_256_gcm_matches_test_case_16_of_the_gcm_specification() {
        let key = "feffe9928665731c6d6a8f9467308308feffe9928665731c6d6a8f9467308308";
        let text = "d9313225f88406e5a55909c5aff5269a86a7a9531534f7da2e4c303d8a318a72\
                    1c3c0c95956809532fcf0e2449a6b525b16aedf5aa0de657ba637b39";
        let sealed = "522dc1f099567d07f47f37a32a84427d643a8cdcbfe5c0c97598a2bd2555d1aa\
                      8cb08e48590dbb3da7b08b1056828838c5f61e6393ba7a0abcc9f662\
                      76fc6ece0f4e1768cddf8853bb2d551b";
        let associated = "feedfacedeadbeeffeedfacedeadbeefabaddad2";
        let vector = [key, "cafebabefacedbaddecaf888", associated, sealed];
        check_vector(Algorithm::Aes256Gcm, vector, &hex::decode(text).unwrap());
    }

    #[test]
    fn a_body_opens_only_as_it_was_sealed() {
        for algorithm in ALGORITHMS {
            let cipher = Cipher::new(algorithm, &[1; 32]);
            for text_bytes in [0, 1, 63, 700, 4096] {
                let mut sealed = vec![9; text_bytes + Cipher::TAG_BYTES];
                cipher.seal([2; 12], b"page", &mut sealed);
                for at in 0..sealed.len() {
                    assert_eq!(cipher.open([2; 12], b"page", &mut sealed[..at].to_vec()), None);
                    let mut altered = sealed.clone();
                    altered[at] ^= 1 << (at % 8);
                    assert_eq!(cipher.open([2; 12], b"page", &mut altered), None);
                }
                let other = Cipher::new(algorithm, &[3; 32]);
                assert_eq!(other.open([2; 12], b"page", &mut sealed.clone()), None);
                assert_eq!(cipher.open([3; 12], b"page", &mut sealed.clone()), None);
                assert_eq!(cipher.open([2; 12], b"cage", &mut sealed.clone()), None);
                assert_eq!(cipher.open([2; 12], b"page", &mut sealed), Some(()));
                assert_eq!(sealed[..text_bytes], vec![9; text_bytes]);
            }
        }
    }
}
