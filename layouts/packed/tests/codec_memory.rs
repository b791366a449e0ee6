//! Checks that the codecs use little heap and stack, and allocate only when they are constructed.
//!
//! Zstandard is C code, whose allocations a Rust global allocator does not see. This program
//! therefore replaces glibc's allocation functions, which both languages call.

use std::cell::Cell;
use std::ffi::c_void;
use std::thread;

use swapmeet_packed::codec::{Algorithm, Cipher, Codec, Compressor, parity};
use swapmeet_protocol::limits::PAGE_BYTES;

thread_local! {
    static CALLS: Cell<usize> = const { Cell::new(0) };
    static REQUESTED_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// Defines a function that counts its calls and their sizes, and passes them on to glibc.
macro_rules! count_calls {
    ($name:ident, $inner:ident, ($($argument:ident: $type:ty),*) -> $result:ty, $bytes:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            unsafe extern "C" {
                fn $inner($($argument: $type),*) -> $result;
            }
            CALLS.set(CALLS.get() + 1);
            REQUESTED_BYTES.set(REQUESTED_BYTES.get() + $bytes);
            // SAFETY: the inner function has the same contract as this one.
            unsafe { $inner($($argument),*) }
        }
    };
}

count_calls!(malloc, __libc_malloc, (bytes: usize) -> *mut c_void, bytes);
count_calls!(calloc, __libc_calloc, (count: usize, bytes: usize) -> *mut c_void, count * bytes);
count_calls!(realloc, __libc_realloc, (old: *mut c_void, bytes: usize) -> *mut c_void, bytes);
count_calls!(free, __libc_free, (old: *mut c_void) -> (), 0);

/// A quarter of the stack of a daemon's thread.
const STACK_BYTES: usize = 64 << 10;

/// Runs `work` on a small stack, and returns how often it allocated or freed.
fn heap_calls(work: impl FnOnce() + Send) -> usize {
    let counted = || {
        let before = CALLS.get();
        work();
        CALLS.get() - before
    };
    let builder = thread::Builder::new().stack_size(STACK_BYTES);
    thread::scope(|scope| builder.spawn_scoped(scope, counted).expect("a thread starts").join())
        .expect("the work does not panic")
}

#[test]
fn a_compressor_is_small_and_allocates_only_when_it_is_made() {
    // The lower bound for Zstandard shows that allocations by C code are counted.
    for (codec, heap_kib) in [(Codec::None, 0..8), (Codec::Lz4, 0..16), (Codec::Zstd, 64..200)] {
        let before = REQUESTED_BYTES.get();
        let mut compressor = Compressor::new(codec);
        let kib = (REQUESTED_BYTES.get() - before) >> 10;
        assert!(heap_kib.contains(&kib), "{codec:?} takes {kib} KiB");

        let calls = heap_calls(|| {
            let mut rng = fastrand::Rng::with_seed(1);
            let [mut page, mut packed, mut expanded] = [[0; PAGE_BYTES]; 3];
            // Zstandard reconsiders the size of its tables after 128 uses.
            for _ in 0..500 {
                let (end, mask) = (rng.usize(..2 * PAGE_BYTES).min(PAGE_BYTES), rng.u8(..));
                page.fill(0);
                page[..end].fill_with(|| rng.u8(..) & mask);
                let length = compressor.compress(&page, &mut packed);
                assert_eq!(compressor.expand(&packed[..length], &mut expanded), Some(()));
                assert_eq!(page, expanded);
                packed[rng.usize(..length)] ^= rng.u8(1..);
                let _ = compressor.expand(&packed[..length], &mut expanded);
            }
        });
        assert_eq!(calls, 0, "{codec:?}");
    }
}

#[test]
fn sealing_and_opening_do_not_allocate() {
    for algorithm in [Algorithm::ChaCha20Poly1305, Algorithm::Aes256Gcm] {
        let cipher = Cipher::new(algorithm, &[1; 32]);
        let calls = heap_calls(|| {
            let mut body = [0; PAGE_BYTES + Cipher::TAG_BYTES];
            cipher.seal([2; 12], b"page", &mut body);
            assert_eq!(cipher.open([2; 12], b"page", &mut body), Some(()));
            assert_eq!(cipher.open([3; 12], b"page", &mut body), None);
        });
        assert_eq!(calls, 0, "{algorithm:?}");
    }
}

#[test]
fn parity_does_not_allocate() {
    let calls = heap_calls(|| {
        for factor in parity::decoding_factors(8, 0b111_1111_1000, 0) {
            parity::add_scaled(factor, &[1; PAGE_BYTES], &mut [2; PAGE_BYTES]);
        }
    });
    assert_eq!(calls, 0);
}
