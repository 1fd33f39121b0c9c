//! Filter, score, pick and count, in one step, so that a burst cannot see the same room twice.

use super::{Dispatcher, Event, Grant, ModelId, ReplicaId, Standing, State, Ticket, flight::Flight};
use crate::{Time, replica::Replica, schedule::Field};

impl<W> Dispatcher<W> {
    /// Returns false if no replica has room.
    pub(super) fn place(&mut self, ticket: Ticket, model: ModelId, now: Time) -> bool {
        let Some(State::Waiting(waiting)) = self.requests.get(ticket) else { return false };
        let Some(best) = self.fleet.best_standing(model, now) else { return false };
        let (settings, pickers) = (&*self.settings, self.fleet.pickers);
        let with_room = |standing: Standing| {
            self.fleet.replicas_of(model).filter(move |(_, replica)| {
                replica.health.standing(now) == standing
                    && replica.has_room(waiting.demand.prompt_tokens, &settings.admission, pickers)
            })
        };
        let (ids, candidates): (Vec<ReplicaId>, Vec<&Replica>) = with_room(best).unzip();
        if ids.is_empty() {
            return false;
        }

        let route = &self.fleet.models[model];
        let named = route.profile.as_ref().and_then(|name| self.profiles.get(name));
        let Some(profile) = named.or_else(|| self.profiles.get(&settings.routing.default_profile)) else {
            return false;
        };
        let scores = profile.score(&Field { candidates: &candidates, settings, pickers });
        let attempts = settings.routing.retries + 1;
        let mut order: Vec<ReplicaId> =
            profile.pick(&scores, attempts, &mut self.rng).into_iter().map(|index| ids[index]).collect();
        let busy = with_room(Standing::Busy).map(|(id, _)| id).filter(|_| best == Standing::Healthy);
        if order.len() < attempts {
            // A replica that fails at once always has room. Overfilling another is better than failing the client.
            let others = self
                .fleet
                .replicas_of(model)
                .filter(|(id, replica)| !order.contains(id) && replica.health.standing(now) == Standing::Healthy);
            order.extend(others.min_by_key(|(_, replica)| replica.load.sequences).map(|(id, _)| id));
        }
        order.extend(busy.take(attempts - order.len()));
        let grant = Grant {
            served_model: route.name.clone(),
            replicas: order.iter().map(|id| self.fleet.replicas[*id].spec.clone()).collect(),
            waited: now.saturating_sub(waiting.since),
            candidates: ids.len(),
            filtered: route.replicas.len() - ids.len(),
        };

        ids.into_iter().zip(scores).for_each(|(id, scores)| self.fleet.replicas[id].scores = scores);
        let Some(waiting) = self.dequeue(ticket) else { return false };
        self.requests[ticket] = State::Flying(Flight::begin(&waiting.demand, model, order, &mut self.fleet, now));
        self.events.push(Event::Decided(waiting.waker, Ok(grant)));
        true
    }
}
