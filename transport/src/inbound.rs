//! A volume's data connections on a donor, and the tokens that admit them.
//!
//! Each of the borrower's queues has at most one entry:
//!
//! ```text
//!         expect             redeem, with the token
//! (none) -------> Expected ------------------------> Rdma or Tcp
//!                    ^                                    |
//!                    +-------------- expect --------------+
//! ```
//!
//! `fence` removes an entry in any state. Invariants:
//!
//! - A token admits one connection, once, and only until the queue's next `expect`.
//! - A queue's old connection is fenced before the token for its next is handed out, so a late
//!   write lands nowhere (G7 in `docs/guarantees.md`).

use std::collections::HashMap;

use parking_lot::Mutex;
use swapmeet_protocol::Token;

use crate::rdma::{Accepted, ConnTable, RdmaError};
use crate::tcp::Responder;

/// One volume's connections and unused tokens, by the number of the borrower's queue.
#[derive(Default)]
pub(crate) struct InboundConns(Mutex<HashMap<u16, InboundConn>>);

/// One queue's connection, or the token that will admit it. Dropping a connection fences it: none
/// of its writes can land afterwards.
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

    /// If `shown` is an unused token, passes `caller` to `accept` and stores the connection in the
    /// token's place. Otherwise returns `caller`, which must be rejected.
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

    /// Drops `queue`'s connection or token.
    pub(crate) fn fence_queue(&self, queue: u16) {
        self.0.lock().remove(&queue);
    }

    /// True if `queue` has redeemed its token, and has not been fenced since.
    pub(crate) fn is_connected(&self, queue: u16) -> bool {
        self.0.lock().get(&queue).is_some_and(|it| !matches!(it, InboundConn::Expected(_)))
    }

    /// Drops the connections and tokens that `should_fence` selects.
    pub(crate) fn fence(&self, should_fence: impl Fn(&InboundConn) -> bool) {
        self.0.lock().retain(|_, inbound_conn| !should_fence(inbound_conn));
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
