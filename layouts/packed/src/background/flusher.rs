//! Writes one stripe at a time: copies full strips from the stage, adds parity, and sends them.

use swapmeet_queue::Action;
use swapmeet_transport::{Buffers, Direction, Tag};

use super::lane::Lane;
use crate::codec::parity;
use crate::columns::Columns;
use crate::links::Links;
use crate::log::NewStripe;
use crate::store::Store;

pub(super) struct Flusher {
    pub(super) lane: Lane,
    writing: Option<NewStripe>,
}

impl Flusher {
    pub(super) fn new(first_tag: Tag) -> Self {
        Self { lane: Lane::new(first_tag), writing: None }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.writing.is_some()
    }

    /// Tells the log how the stripe has fared, once all its WRITEs have ended.
    pub(super) fn finish(&mut self, store: &Store) {
        if let Some(new) = self.writing.take_if(|_| self.lane.is_idle()) {
            let has_arrived = self.lane.arrived == new.stripe.present;
            store.with_log(|log| log.end_stripe(new, has_arrived));
        }
    }

    /// Starts to write the next stripe, if this flusher is free and there is one.
    pub(super) fn start(
        &mut self,
        store: &Store,
        links: &mut Links,
        buffers: &mut Buffers,
        act: &mut dyn FnMut(Action),
    ) {
        if self.is_busy() {
            return;
        }
        let Some(new) = store.with_log(|log| log.begin_stripe(&|it| links.is_up(it))) else {
            return;
        };
        let data = new.stripe.data;
        for column in 0..data {
            store.state.read_stage(new.buffers[column], 0, buffers.get_mut(self.lane.tag(column)));
        }
        for column in (new.stripe.present - Columns::first(data)).iter() {
            buffers.get_mut(self.lane.tag(column)).fill(0);
            for source in 0..data {
                let [from, to] = buffers.get_pair_mut([source, column].map(|it| self.lane.tag(it)));
                parity::add_scaled(parity::encoding_factor(column - data, source), from, to);
            }
        }
        self.lane.start(Direction::Write, &new.stripe, links, buffers, act);
        self.writing = Some(new);
    }
}
