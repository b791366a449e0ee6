//! The spare buffers with which a read can leave a late donor, and start again on another copy.
//!
//! A READ in flight cannot be cancelled, and may fill its buffer at any time until its connection
//! is halted. So the request exchanges that buffer for a spare, and the *abandoned* READ keeps the
//! buffer that it has. Nothing ever looks at what an abandoned READ brings.
//!
//! A buffer's *place* is its tag in the queue's [`Buffers`]: first come the commands' tags, and
//! then the spares. An exchange changes places, so a transfer goes by its buffer's *id*, which is
//! fixed.

use swapmeet_queue::DonorIndex;
use swapmeet_transport::{Buffers, Tag};

pub(super) struct Spares {
    /// By place: the id of the buffer that is there.
    ids: Box<[Tag]>,
    /// By id: the buffer's place.
    places: Box<[Tag]>,
    /// By place: the donor of the abandoned READ that has the buffer. Only a spare can have one.
    abandoned: Box<[Option<DonorIndex>]>,
    /// The place of the first spare.
    first: Tag,
}

impl Spares {
    pub(super) fn new(tags: Tag, spares: Tag) -> Self {
        let ids = Box::from_iter(0..tags + spares);
        Self { places: ids.clone(), abandoned: vec![None; ids.len()].into(), ids, first: tags }
    }

    /// The id of the buffer that the command with this `tag` has now.
    pub(super) fn id_of(&self, tag: Tag) -> Tag {
        self.ids[usize::from(tag)]
    }

    /// The tag of the command that has the buffer with this `id`. `None` for a spare.
    pub(super) fn tag_of(&self, id: Tag) -> Option<Tag> {
        Some(self.places[usize::from(id)]).filter(|&place| place < self.first)
    }

    /// Leaves the buffer of `tag` to its READ from `donor`, and gives the tag a spare. Returns
    /// false, and changes nothing, if no spare is free.
    pub(super) fn abandon(&mut self, tag: Tag, donor: DonorIndex, buffers: &mut Buffers) -> bool {
        let mut spares = (self.first..).zip(&mut self.abandoned[usize::from(self.first)..]);
        let Some((spare, read)) = spares.find(|(_, read)| read.is_none()) else { return false };
        *read = Some(donor);
        buffers.exchange(tag, spare);
        self.ids.swap(tag.into(), spare.into());
        for place in [tag, spare] {
            self.places[usize::from(self.id_of(place))] = place;
        }
        true
    }

    /// True if an abandoned READ has the buffer with this `id`.
    pub(super) fn is_abandoned(&self, id: Tag) -> bool {
        self.abandoned[usize::from(self.places[usize::from(id)])].is_some()
    }

    /// Frees the spare with this `id`, if it has an abandoned READ from `donor`. True if it had.
    pub(super) fn end(&mut self, id: Tag, donor: DonorIndex) -> bool {
        let place = self.places[usize::from(id)];
        self.abandoned[usize::from(place)].take_if(|it| *it == donor).is_some()
    }
}
