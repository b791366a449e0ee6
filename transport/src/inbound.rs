//! A volume's data connections on a donor, and the tokens that admit them.
//!
//! A queue has at most one connection, of either transport. The old one is destroyed before the
//! next is expected, so a late write lands nowhere (G7).

use std::collections::HashMap;

use parking_lot::Mutex;
use swapmeet_protocol::Token;

use crate::rdma::{Accepted, ConnTable, RdmaError};
use crate::tcp::Responder;

/// By the borrower's queue.
#[derive(Default)]
pub(crate) struct InboundConns(Mutex<HashMap<u16, InboundConn>>);

/// Dropping it fences its connection.
pub(crate) enum InboundConn {
    Expected(Token),
    Rdma(Accepted),
    Tcp { _responder: Responder },
}

impl InboundConns {
    /// Fences `queue`'s connection, voids its last token, and issues a new one.
    pub(crate) fn expect(&self, queue: u16) -> Token {
        let token = Token::random();
        self.0.lock().insert(queue, InboundConn::Expected(token));
        token
    }

    /// Has `accept` let `caller` in, if `shown` is an unused token. Otherwise returns the caller.
    pub(crate) fn redeem<C, E>(
        &self,
        shown: Option<Token>,
        caller: C,
        accept: impl FnOnce(C) -> Result<InboundConn, E>,
    ) -> Result<Option<C>, E> {
        let mut inbound = self.0.lock();
        let is_shown = |it: &&mut _| matches!(it, InboundConn::Expected(it) if Some(*it) == shown);
        let Some(inbound_conn) = inbound.values_mut().find(is_shown) else {
            return Ok(Some(caller));
        };
        *inbound_conn = accept(caller)?;
        Ok(None)
    }

    pub(crate) fn fence(&self, is_doomed: impl Fn(&InboundConn) -> bool) {
        self.0.lock().retain(|_, inbound_conn| !is_doomed(inbound_conn));
    }
}

impl ConnTable for InboundConns {
    fn redeem_rdma<R>(
        &self,
        token: Option<Token>,
        request: R,
        accept: impl FnOnce(R) -> Result<Accepted, RdmaError>,
    ) -> Result<Option<R>, RdmaError> {
        self.redeem(token, request, |request| accept(request).map(InboundConn::Rdma))
    }

    fn fence_rdma(&self, should_fence: impl Fn(&Accepted) -> bool) {
        self.fence(|it| matches!(it, InboundConn::Rdma(accepted) if should_fence(accepted)));
    }
}
