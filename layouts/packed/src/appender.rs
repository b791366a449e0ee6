//! Seals a compressed page, appends it to the thread's open strip, and enters it in the index.
//!
//! Each queue has a strip of its own, so sealing and copying need no lock. The bytes are in the
//! stage before the index points to them, so a worker that dies in between leaves the page as it
//! was.

use crate::log::{Blocked, Log, OpenStrip, Version, Writer};
use crate::object::{HEADER_BYTES, MAX_OBJECT_BYTES, Object, object_bytes};
use crate::state::Entry;
use crate::store::Store;

pub(crate) struct Appender {
    writer: Writer,
    strip: Option<OpenStrip>,
    /// Where an object is sealed. It is not sealed in the stage, which a worker that died halfway
    /// would leave with plaintext in it.
    sealed: Box<[u8]>,
}

impl Appender {
    pub(crate) fn new(writer: Writer) -> Self {
        Self { writer, strip: None, sealed: vec![0; MAX_OBJECT_BYTES].into() }
    }

    /// Makes the compressed page `body` the content of `page`, unless the page is no longer the
    /// `expected` version. Returns whether it did.
    pub(crate) fn append(
        &mut self,
        store: &Store,
        page: u64,
        body: &[u8],
        expected: Option<Version>,
    ) -> Result<bool, Blocked> {
        let (body_bytes, writer) = (body.len(), self.writer);
        let bytes = object_bytes(body_bytes);
        let mut strip = store.with_log(|log| self.take_strip(log, store, page, bytes))?;
        let object = Object { page, strip: strip.id, offset: strip.used_bytes, body_bytes };
        let sealed = object.seal(&store.cipher, body, &mut self.sealed);
        store.state.write_stage(strip.buffer, object.offset, sealed);
        strip.used_bytes += bytes;
        self.strip = Some(strip);

        let entry = Entry::Object { strip: object.strip.number, offset: object.offset, body_bytes };
        Ok(store.with_log(|log| {
            match writer {
                Writer::Front => log.totals.appended_bytes += bytes as u64,
                Writer::Cleaner => log.totals.cleaned_bytes += bytes as u64,
            }
            log.commit(page, entry, expected)
        }))
    }

    /// Returns an open strip that has room for an object of `bytes`, if the volume has room for it.
    fn take_strip(
        &mut self,
        log: &mut Log,
        store: &Store,
        page: u64,
        bytes: usize,
    ) -> Result<OpenStrip, Blocked> {
        if self.writer == Writer::Front {
            log.admit(page, bytes)?;
        }
        match self.strip.take() {
            Some(strip) if strip.used_bytes + bytes <= store.spec.strip_bytes => return Ok(strip),
            Some(strip) => {
                // A header of zeros ends the strip, so that the cleaner stops before older bytes.
                store.state.write_stage(strip.buffer, strip.used_bytes, &[0; HEADER_BYTES]);
                log.close_strip(strip);
            }
            None => {}
        }
        log.open_strip(self.writer)
    }
}
