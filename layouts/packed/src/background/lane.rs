//! A *lane*: the buffers and the transfers for one whole stripe, one for each column.

use swapmeet_queue::Action;
use swapmeet_transport::{Buffers, Direction, Tag, Transfer};

use crate::columns::{Columns, Stripe};
use crate::links::Links;

pub(super) struct Lane {
    first_tag: Tag,
    pending: Columns,
    /// The columns whose transfers have succeeded.
    pub(super) arrived: Columns,
}

impl Lane {
    pub(super) fn new(first_tag: Tag) -> Self {
        Self { first_tag, pending: Columns::NONE, arrived: Columns::NONE }
    }

    /// The tag of the buffer for `column`.
    pub(super) fn tag(&self, column: usize) -> Tag {
        self.first_tag + Tag::try_from(column).unwrap_or(0)
    }

    /// True if no transfer is in flight.
    pub(super) fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    /// Starts to move the strips in the present columns of `stripe`, whose links must be up.
    pub(super) fn start(
        &mut self,
        direction: Direction,
        stripe: &Stripe,
        links: &mut Links,
        buffers: &mut Buffers,
        act: &mut dyn FnMut(Action),
    ) {
        (self.pending, self.arrived) = (stripe.present, Columns::NONE);
        for column in stripe.present.iter() {
            let tag = self.tag(column);
            let strip_bytes = buffers.get_mut(tag).len();
            let (local, remote) = (buffers.lend(tag, 0..strip_bytes), stripe.address(column, 0));
            links.start(stripe.donor(column), Transfer { tag, direction, local, remote }, act);
        }
    }

    pub(super) fn transfer_ended(&mut self, column: usize, has_succeeded: bool) {
        self.pending = self.pending - Columns::one(column);
        if has_succeeded {
            self.arrived = self.arrived | Columns::one(column);
        }
    }
}
