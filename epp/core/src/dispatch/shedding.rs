//! What all queues share: bytes, and open requests. When those run out, the requests with the least claim go.

use super::{Dispatcher, Ticket};
use crate::{Error, Time, request::Caller};

impl<W> Dispatcher<W> {
    /// Counts `bytes` more of a body, which has `so_far` counted already. [`Self::submit`] takes them over.
    pub fn hold_bytes(&mut self, caller: &Caller, so_far: usize, bytes: usize, now: Time) -> Result<(), Error> {
        while self.held_bytes + bytes > self.settings.limits.max_queued_bytes.0 {
            let rival = (&*caller.tenant, self.settings.admission.weight_of(&caller.tenant), so_far + bytes);
            let mut own_band = self.fleet.models.values().filter_map(|model| model.queues.get(caller.band));
            let victim = self
                .lowest_below(caller.band)
                .or_else(|| own_band.find_map(|queue| queue.greediest_by_bytes(Some(rival))));
            self.refuse(victim.ok_or(Error::Overloaded)?, Error::Displaced, now);
        }
        self.held_bytes += bytes;
        Ok(())
    }

    pub fn release_bytes(&mut self, bytes: usize) {
        self.held_bytes -= bytes;
    }

    /// Makes room for one more open request, if a lower band has one queued.
    pub fn displace_for(&mut self, caller: &Caller, now: Time) -> Result<(), Error> {
        self.refuse(self.lowest_below(caller.band).ok_or(Error::Overloaded)?, Error::Displaced, now);
        Ok(())
    }

    /// A newest request in the lowest band, since it has invested the least waiting.
    fn lowest_below(&self, band: usize) -> Option<Ticket> {
        (band + 1..self.settings.admission.bands.len()).rev().find_map(|lower| {
            let longest =
                self.fleet.models.values().map(|model| &model.queues[lower]).max_by_key(|queue| queue.len())?;
            longest.greediest_by_bytes(None)
        })
    }
}
