//! The server's side of NBD's "fixed newstyle" handshake, in which a client selects the export.

use std::io;

use swapmeet_protocol::Name;
use swapmeet_protocol::limits::PAGE_BYTES;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{ALLOCATION_CONTEXT, MAX_CLIENTS, MAX_REQUEST_BYTES, Terms};

const OPTION_MAGIC: [u8; 8] = *b"IHAVEOPT";
const REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;
/// The most data that a client's option may carry: twice the longest name that NBD allows.
const MAX_OPTION_BYTES: u32 = 8192;

const FIXED_NEWSTYLE: u16 = 1 << 0;
const NO_ZEROES: u16 = 1 << 1;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;
const OPT_STRUCTURED_REPLY: u32 = 8;
const OPT_LIST_META_CONTEXT: u32 = 9;
const OPT_SET_META_CONTEXT: u32 = 10;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_META_CONTEXT: u32 = 4;
const REP_ERR_UNSUP: u32 = 1 << 31 | 1;
const REP_ERR_POLICY: u32 = 1 << 31 | 2;
const REP_ERR_INVALID: u32 = 1 << 31 | 3;
const REP_ERR_UNKNOWN: u32 = 1 << 31 | 6;

const INFO_EXPORT: u16 = 0;
const INFO_BLOCK_SIZE: u16 = 3;

const ALLOCATION: &[u8] = b"base:allocation";

const HAS_FLAGS: u16 = 1 << 0;
const READ_ONLY: u16 = 1 << 1;
const SEND_FLUSH: u16 = 1 << 2;
const SEND_FUA: u16 = 1 << 3;
const SEND_TRIM: u16 = 1 << 5;
const SEND_WRITE_ZEROES: u16 = 1 << 6;
const CAN_MULTI_CONN: u16 = 1 << 8;
const SEND_FAST_ZERO: u16 = 1 << 11;

/// A reply to an option: its type and its data.
type Reply = (u32, Vec<u8>);

/// What the handshake tells clients about the export. Clients may also select it by the empty name.
#[derive(Clone)]
pub(crate) struct ExportInfo {
    pub(crate) name: Name,
    pub(crate) size_bytes: u64,
    pub(crate) zeroes_fast: bool,
    pub(crate) is_read_only: bool,
}

/// Answers the client's options until it selects the export, and then calls `admit`, which may
/// refuse the client by returning `None`.
///
/// Returns what `admit` gave and the connection's terms once the client may send requests, or
/// `None` if the connection is to be closed.
pub(crate) async fn negotiate<S: AsyncRead + AsyncWrite + Unpin, T>(
    mut stream: S,
    export: &ExportInfo,
    admit: impl Fn(&S) -> Option<T>,
) -> io::Result<Option<(T, Terms)>> {
    let ExportInfo { size_bytes, is_read_only, .. } = *export;
    let mut terms = Terms { size_bytes, is_read_only, ..Terms::default() };
    let offered = FIXED_NEWSTYLE | NO_ZEROES;
    stream.write_all(&[b"NBDMAGIC", &OPTION_MAGIC[..], &offered.to_be_bytes()].concat()).await?;
    let client_flags = stream.read_u32().await?;
    if client_flags & !u32::from(offered) != 0 {
        return Ok(None);
    }
    while let Some((option, data)) = read_option(&mut stream).await? {
        if option == OPT_EXPORT_NAME {
            let Some(admission) = export.has_name(&data).then(|| admit(&stream)).flatten() else {
                break;
            };
            let padding = if client_flags & u32::from(NO_ZEROES) == 0 { 124 } else { 0 };
            stream.write_all(&[export.size_and_flags(), vec![0; padding]].concat()).await?;
            return Ok(Some((admission, terms)));
        }
        let (mut replies, mut admission) = (export.answer(option, &data, &mut terms), None);
        if option == OPT_GO && matches!(replies.last(), Some((REP_ACK, _))) {
            admission = admit(&stream);
            if admission.is_none() {
                let reason = format!("the export has its limit of {MAX_CLIENTS} connections");
                replies = vec![(REP_ERR_POLICY, reason.into())];
            }
        }
        for (kind, data) in replies {
            let head = [option, kind, length(&data)].map(u32::to_be_bytes);
            stream
                .write_all(&[&REPLY_MAGIC.to_be_bytes(), head.as_flattened(), &data].concat())
                .await?;
        }
        if admission.is_some() || option == OPT_ABORT {
            return Ok(admission.map(|it| (it, terms)));
        }
    }
    Ok(None)
}

/// Reads an option's number and data. Returns `None` if its magic is wrong or it is too long.
async fn read_option(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<(u32, Vec<u8>)>> {
    if stream.read_u64().await?.to_be_bytes() != OPTION_MAGIC {
        return Ok(None);
    }
    let (option, bytes @ ..=MAX_OPTION_BYTES) =
        (stream.read_u32().await?, stream.read_u32().await?)
    else {
        return Ok(None);
    };
    let mut data = vec![0; bytes as usize];
    stream.read_exact(&mut data).await?;
    Ok(Some((option, data)))
}

impl ExportInfo {
    /// The replies to an option, which may change the connection's `terms`.
    fn answer(&self, option: u32, data: &[u8], terms: &mut Terms) -> Vec<Reply> {
        let (name, ack) = (self.name.as_str().as_bytes(), (REP_ACK, Vec::new()));
        match (option, wanted_export(data)) {
            (OPT_ABORT, _) => vec![ack],
            (OPT_LIST, _) if data.is_empty() => {
                vec![(REP_SERVER, [&length(name).to_be_bytes(), name].concat()), ack]
            }
            (OPT_INFO | OPT_GO, Some(wanted)) if self.has_name(wanted) => {
                let info =
                    |kind: u16, data: &[u8]| (REP_INFO, [&kind.to_be_bytes(), data].concat());
                let sizes = [1, length(&[0; PAGE_BYTES]), MAX_REQUEST_BYTES].map(u32::to_be_bytes);
                let export = info(INFO_EXPORT, &self.size_and_flags());
                vec![export, info(INFO_BLOCK_SIZE, sizes.as_flattened()), ack]
            }
            (OPT_INFO | OPT_GO, Some(_)) => self.unknown_export(),
            (OPT_STRUCTURED_REPLY, _) if data.is_empty() => {
                terms.has_structured_replies = true;
                vec![ack]
            }
            (OPT_LIST_META_CONTEXT, _) => self.find_contexts(data, true),
            (OPT_SET_META_CONTEXT, _) if terms.has_structured_replies => {
                let replies = self.find_contexts(data, false);
                terms.has_block_status = matches!(replies[..], [(REP_META_CONTEXT, _), ..]);
                replies
            }
            (OPT_LIST | OPT_INFO | OPT_GO | OPT_STRUCTURED_REPLY | OPT_SET_META_CONTEXT, _) => {
                vec![(REP_ERR_INVALID, Vec::new())]
            }
            _ => vec![(REP_ERR_UNSUP, Vec::new())],
        }
    }

    /// The replies to a query for metadata contexts. Only a query that `is_listing` may ask for all
    /// contexts, or for all of a namespace.
    fn find_contexts(&self, data: &[u8], is_listing: bool) -> Vec<Reply> {
        let queries = match context_queries(data) {
            None => return vec![(REP_ERR_INVALID, Vec::new())],
            Some((name, _)) if !self.has_name(name) => return self.unknown_export(),
            Some((_, queries)) => queries,
        };
        let is_wanted = queries.contains(&ALLOCATION)
            || is_listing && (queries.is_empty() || queries.contains(&&b"base:"[..]));
        let id = if is_listing { 0 } else { ALLOCATION_CONTEXT };
        let found = is_wanted.then(|| (REP_META_CONTEXT, [&id.to_be_bytes(), ALLOCATION].concat()));
        found.into_iter().chain([(REP_ACK, Vec::new())]).collect()
    }

    fn unknown_export(&self) -> Vec<Reply> {
        vec![(REP_ERR_UNKNOWN, format!("the only export is {}", self.name).into())]
    }

    fn has_name(&self, name: &[u8]) -> bool {
        name.is_empty() || name == self.name.as_str().as_bytes()
    }

    fn size_and_flags(&self) -> Vec<u8> {
        let fast_zero = if self.zeroes_fast { SEND_FAST_ZERO } else { 0 };
        let writes = SEND_FUA | SEND_TRIM | SEND_WRITE_ZEROES | fast_zero;
        let flags = HAS_FLAGS
            | SEND_FLUSH
            | CAN_MULTI_CONN
            | if self.is_read_only { READ_ONLY } else { writes };
        [&self.size_bytes.to_be_bytes()[..], &flags.to_be_bytes()].concat()
    }
}

/// The export name in the data of `OPT_INFO` or `OPT_GO`, or `None` if the data is malformed. The
/// list of requested information after the name is ignored, since the reply is always the same.
fn wanted_export(mut data: &[u8]) -> Option<&[u8]> {
    let name = take_string(&mut data)?;
    let (count, list) = data.split_first_chunk()?;
    (list.len() == 2 * usize::from(u16::from_be_bytes(*count))).then_some(name)
}

/// The export name and the queries in the data of an option about metadata contexts, or `None` if
/// the data is malformed.
fn context_queries(mut data: &[u8]) -> Option<(&[u8], Vec<&[u8]>)> {
    let name = take_string(&mut data)?;
    let (count, mut list) = data.split_first_chunk()?;
    let queries = Vec::from_iter(std::iter::from_fn(|| take_string(&mut list)));
    (list.is_empty() && queries.len() == u32::from_be_bytes(*count) as usize)
        .then_some((name, queries))
}

/// Takes a string, which follows its length, off the start of `data`.
fn take_string<'a>(data: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (bytes, rest) = data.split_first_chunk()?;
    let string;
    (string, *data) = rest.split_at_checked(u32::from_be_bytes(*bytes) as usize)?;
    Some(string)
}

fn length(data: &[u8]) -> u32 {
    data.len().try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use crate::fuzz::handshake;

    const GO: &[u8] = b"\0\0\0\x03IHAVEOPT\0\0\0\x07\0\0\0\x0a\0\0\0\x02db\0\x01\0\x03";

    #[test]
    fn both_ways_of_choosing_the_export_work_and_only_with_its_name() {
        for (hello, is_admitted) in [
            (GO, true),
            (b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\0", true),
            (b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\x02no", false),
            (b"\0\0\0\x03IHAVEOPT\0\0\0\x07\0\0\0\x08\0\0\0\x02no\0\0", false),
            (b"\0\0\0\x03IHAVEOPT\0\0\0\x07\xff\xff\xff\xff", false),
        ] {
            assert_eq!(handshake(hello), is_admitted, "{hello:?}");
        }
    }

    #[test]
    fn block_status_needs_structured_replies_and_the_exact_name_of_its_context() {
        let option = |number: u8, data: &[u8]| {
            [&b"IHAVEOPT\0\0\0"[..], &[number], &super::length(data).to_be_bytes(), data].concat()
        };
        let set = |query: &[u8]| {
            option(
                10,
                &[&b"\0\0\0\0\0\0\0\x01"[..], &super::length(query).to_be_bytes(), query].concat(),
            )
        };
        let (structured, allocation) = (option(8, b""), set(b"base:allocation"));
        for (options, expected) in [
            (vec![structured.clone(), allocation.clone()], (true, true)),
            (vec![allocation.clone(), structured.clone()], (true, false)),
            (vec![structured.clone(), set(b"base:")], (true, false)),
            (
                vec![structured, allocation.clone(), option(10, b"\0\0\0\0\xff\xff\xff\xff")],
                (true, false),
            ),
            (vec![option(8, b"x"), allocation], (false, false)),
        ] {
            let hello = [&GO[..4], &options.concat(), &GO[4..]].concat();
            let terms = crate::fuzz::terms_after(&hello).unwrap();
            assert_eq!(
                (terms.has_structured_replies, terms.has_block_status),
                expected,
                "{hello:?}"
            );
        }
    }

    #[test]
    fn a_garbled_or_cut_off_handshake_is_not_admitted() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            // Spare the client's flags at the start and the information request at the end, which
            // could be changed and still be valid.
            let (mut garbled, place) = (GO.to_vec(), rng.usize(4..GO.len() - 2));
            garbled[place] ^= rng.u8(1..);
            assert!(!handshake(&garbled) && !handshake(&GO[..place]), "{garbled:?}");
        }
    }
}
