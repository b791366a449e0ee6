//! A volume's data connections on a donor, and the tokens that admit them.
//!
//! A queue has at most one connection, of either transport. The old one is destroyed before the
//! next is expected, so a late write lands nowhere (G7).

use std::collections::HashMap;

use parking_lot::Mutex;
use swapmeet_protocol::Token;

use crate::rdma::Accepted;
use crate::tcp::Responder;

/// By the borrower's queue.
#[derive(Default)]
pub(crate) struct Entrances(Mutex<HashMap<u16, Entrance>>);

/// Dropping it fences its connection.
pub(crate) enum Entrance {
    Expected(Token),
    Rdma(Accepted),
    Tcp { _responder: Responder },
}

impl Entrances {
    /// Fences `queue`'s connection, voids its last token, and issues a new one.
    pub(crate) fn expect(&self, queue: u16) -> Token {
        let token = Token::random();
        self.0.lock().insert(queue, Entrance::Expected(token));
        token
    }

    /// Has `accept` let `caller` in, if `shown` is an unused token. Otherwise returns the caller.
    pub(crate) fn redeem<C, E>(
        &self,
        shown: Option<Token>,
        caller: C,
        accept: impl FnOnce(C) -> Result<Entrance, E>,
    ) -> Result<Option<C>, E> {
        let mut entrances = self.0.lock();
        let is_shown = |it: &&mut _| matches!(it, Entrance::Expected(it) if Some(*it) == shown);
        let Some(entrance) = entrances.values_mut().find(is_shown) else { return Ok(Some(caller)) };
        *entrance = accept(caller)?;
        Ok(None)
    }

    pub(crate) fn fence(&self, is_doomed: impl Fn(&Entrance) -> bool) {
        self.0.lock().retain(|_, entrance| !is_doomed(entrance));
    }
}
