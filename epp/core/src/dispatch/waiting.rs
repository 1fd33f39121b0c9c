//! Admission: requests wait here, not in an engine, until a replica has room.

use std::sync::Arc;

use super::{Demand, Dispatcher, Event, ModelId, Standing, State, Ticket};
use crate::{Error, Time};

#[derive(Debug)]
pub(super) struct Waiting<W> {
    pub(super) demand: Demand,
    pub(super) waker: W,
    pub(super) since: Time,
    arrival: u64,
    asked_for: Arc<str>,
    /// Whose queue it is in.
    home: ModelId,
}

impl<W> Dispatcher<W> {
    /// An [`Event::Decided`] follows, at once if a replica has room. The ticket must be finished either way.
    pub fn submit(&mut self, model: Arc<str>, demand: Demand, waker: W, now: Time) -> Result<Ticket, Error> {
        if self.draining {
            return Err(Error::ShuttingDown);
        }
        let home = self.fleet.home_of(&model, now)?;
        let arrival = self.next_arrival;
        self.next_arrival += 1;
        let ticket = self.requests.insert(State::Waiting(Waiting {
            demand,
            waker,
            since: now,
            arrival,
            asked_for: model,
            home,
        }));
        self.arrivals.insert(arrival, ticket);
        self.fleet.models[home].queue.insert(arrival, ticket);
        self.pump(home, now);
        if self.fleet.models[home].queue.len() > self.settings.admission.queue_capacity_per_band {
            self.refuse(ticket, Error::QueueFull);
        }
        Ok(ticket)
    }

    /// Dispatches from the head of a queue for as long as there is room.
    pub(super) fn pump(&mut self, model: ModelId, now: Time) {
        while let Some((_, &ticket)) = self.fleet.models.get(model).and_then(|model| model.queue.first_key_value()) {
            if !self.place(ticket, model, now) {
                return self.await_room(model, now);
            }
        }
        self.retries.remove(&model);
    }

    /// Like [`Self::pump`], after a change in health that may have made a fallback the better home.
    pub(super) fn reconsider(&mut self, model: ModelId, now: Time) {
        if self.fleet.best_standing(model, now) != Some(Standing::Healthy) {
            let queued: Vec<Ticket> =
                self.fleet.models.get(model).into_iter().flat_map(|model| model.queue.values().copied()).collect();
            let mut homes: Vec<ModelId> = queued.into_iter().filter_map(|ticket| self.rehome(ticket, now)).collect();
            homes.sort_unstable();
            homes.dedup();
            homes.into_iter().for_each(|home| self.pump(home, now));
        }
        self.pump(model, now);
    }

    /// Moves a request to the queue in which it would start now, and returns that queue if it is another.
    pub(super) fn rehome(&mut self, ticket: Ticket, now: Time) -> Option<ModelId> {
        let Some(State::Waiting(waiting)) = self.requests.get_mut(ticket) else { return None };
        match self.fleet.home_of(&waiting.asked_for, now) {
            Ok(home) if home == waiting.home => None,
            Ok(home) => {
                if let Some(old) = self.fleet.models.get_mut(std::mem::replace(&mut waiting.home, home)) {
                    old.queue.remove(&waiting.arrival);
                }
                self.fleet.models[home].queue.insert(waiting.arrival, ticket);
                Some(home)
            }
            Err(error) => {
                self.refuse(ticket, error);
                None
            }
        }
    }

    pub(super) fn refuse(&mut self, ticket: Ticket, error: Error) {
        if let Some(waiting) = self.dequeue(ticket) {
            self.events.push(Event::Decided(waiting.waker, Err(error)));
        }
    }

    /// A large request at the head may have been all that held up the ones behind it.
    pub(super) fn withdraw(&mut self, ticket: Ticket, now: Time) {
        if let Some(waiting) = self.dequeue(ticket) {
            self.pump(waiting.home, now);
        }
    }

    pub(super) fn dequeue(&mut self, ticket: Ticket) -> Option<Waiting<W>> {
        let state = self.requests.get_mut(ticket).filter(|state| matches!(state, State::Waiting(_)))?;
        let State::Waiting(waiting) = std::mem::replace(state, State::Over) else { return None };
        self.arrivals.remove(&waiting.arrival);
        if let Some(model) = self.fleet.models.get_mut(waiting.home) {
            model.queue.remove(&waiting.arrival);
        }
        Some(waiting)
    }

    /// The request that has waited longest, and when it expires.
    pub(super) fn oldest(&self) -> Option<(Ticket, Time)> {
        let (_, &ticket) = self.arrivals.first_key_value()?;
        let State::Waiting(waiting) = self.requests.get(ticket)? else { return None };
        Some((ticket, waiting.since + self.settings.admission.queue_ttl))
    }

    /// Arranges to hear of room that no finishing request will announce.
    fn await_room(&mut self, model: ModelId, now: Time) {
        let (admission, pickers) = (&self.settings.admission, self.fleet.pickers);
        let unsure = self
            .fleet
            .replicas_of(model)
            .filter(|(_, replica)| !replica.probe_requested && replica.may_hide_room(admission, pickers));
        for id in unsure.map(|(id, _)| id).collect::<Vec<_>>() {
            self.request_probe(id);
        }
        match self.fleet.replicas_of(model).filter_map(|(_, replica)| replica.health.next_change(now)).min() {
            Some(at) => self.retries.insert(model, at),
            None => self.retries.remove(&model),
        };
    }
}
