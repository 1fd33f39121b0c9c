//! Removes from a stream the usage and timings that only the gateway asked for.

use std::{ops::Range, time::Duration};

use super::{
    events::{ParsedEvent, is_set},
    sse,
};
use crate::{Time, json::Cursor, request::Withheld};

/// The longest time for which a finishing event is held back while waiting for the usage event that should follow.
const LONGEST_HOLD: Duration = Duration::from_millis(200);
/// The members that every chunk repeats. They carry no new information in a usage event.
const ENVELOPE: [&str; 8] = ["id", "object", "created", "model", "choices", "usage", "service_tier", "obfuscation"];

/// Filters events so that the client gets the stream that its own request would have produced.
#[derive(Debug)]
pub(super) struct UsageFilter {
    withheld: Withheld,
    /// The event that finished a choice, held back until the usage event arrives. When asked for usage, engines move
    /// members such as llama.cpp's `timings` from this event to the usage event, and they must be moved back.
    finish: Vec<u8>,
    held_at: Time,
    has_running_usage: bool,
    last: Destination,
}

/// Where an event went.
#[derive(Debug, Clone, Copy)]
enum Destination {
    Client,
    Held,
    Nowhere,
}

impl UsageFilter {
    pub(super) fn new(withheld: Withheld) -> Self {
        Self { withheld, finish: Vec::new(), held_at: Time::ZERO, has_running_usage: false, last: Destination::Client }
    }

    /// Writes `event` to `out` without the withheld members, or holds it back or drops it. `data` is the event's data.
    pub(super) fn filter(&mut self, event: &[u8], data: &str, parsed: &ParsedEvent<'_>, out: &mut Vec<u8>, now: Time) {
        if self.withheld.final_usage && parsed.is_usage_alone() {
            return self.drop_usage_event(event, data, parsed, out);
        }
        self.release(out);
        let member = self.member_to_remove(parsed);
        let is_held = self.withheld.final_usage && parsed.finishes_choice && !parsed.is_error;
        let destination = if is_held { &mut self.finish } else { out };
        match member {
            Some(member) => sse::write_with_data(destination, event, &without_member(data, member)),
            None => destination.extend_from_slice(event),
        }
        self.held_at = now;
        self.last = if is_held { Destination::Held } else { Destination::Client };
    }

    /// Forwards bytes that were not parsed, after any event that is being held back.
    pub(super) fn pass(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        self.release(out);
        out.extend_from_slice(bytes);
        self.last = Destination::Client;
    }

    pub(super) fn discard(&mut self) {
        self.last = Destination::Nowhere;
    }

    /// Completes the previous event's blank line.
    pub(super) fn line_feed(&mut self, out: &mut Vec<u8>) {
        match self.last {
            Destination::Held if !self.finish.is_empty() => self.finish.push(b'\n'),
            Destination::Client | Destination::Held => out.push(b'\n'),
            Destination::Nowhere => {}
        }
    }

    /// When [`Self::release`] is due.
    pub(super) fn due(&self) -> Option<Time> {
        (!self.finish.is_empty()).then(|| self.held_at + LONGEST_HOLD)
    }

    pub(super) fn release(&mut self, out: &mut Vec<u8>) {
        out.append(&mut self.finish);
    }

    fn member_to_remove(&mut self, parsed: &ParsedEvent<'_>) -> Option<Range<usize>> {
        parsed.choice?;
        if let Some(timings) = &parsed.timings_member {
            // The final timings are always sent to the client, and so is the usage in the same event.
            return (self.withheld.timings && !parsed.finishes_choice).then(|| timings.clone());
        }
        let usage = parsed.usage_member.clone().filter(|_| self.withheld.running_usage)?;
        if parsed.follows_last_finish {
            return self.withheld.final_usage.then_some(usage);
        }
        self.has_running_usage |= !parsed.finishes_choice;
        // An engine that has no running usage may put its only count into the last choice.
        (self.has_running_usage || self.withheld.final_usage).then_some(usage)
    }

    /// Drops a usage event. Its other members are moved back into the event that finished the choice.
    fn drop_usage_event(&mut self, event: &[u8], data: &str, parsed: &ParsedEvent<'_>, out: &mut Vec<u8>) {
        self.last = Destination::Nowhere;
        let mut extras = members_of(data);
        extras.retain(|member| !ENVELOPE.contains(&member.key) && is_set(member.value));
        let finish = std::mem::take(&mut self.finish);
        let finish_data = sse::data_of(&finish).unwrap_or_default();
        let finish_data = sse::text_of(&finish_data);
        match finish_data.trim_end().strip_suffix('}') {
            Some(_) if extras.is_empty() => out.extend_from_slice(&finish),
            Some(unclosed) => {
                let present = members_of(&finish_data);
                let mut parts = vec![unclosed];
                for extra in extras.iter().filter(|extra| present.iter().all(|member| member.key != extra.key)) {
                    parts.extend([",", extra.whole]);
                }
                parts.push("}");
                sse::write_with_data(out, &finish, &parts);
            }
            None => {
                out.extend_from_slice(&finish);
                // An event without choices breaks some clients, so it is not sent only to carry `system_fingerprint`.
                let has_useful_members = extras.iter().any(|extra| extra.key != "system_fingerprint");
                if let Some(usage) = parsed.usage_member.clone().filter(|_| has_useful_members) {
                    sse::write_with_data(out, event, &without_member(data, usage));
                    self.last = Destination::Client;
                }
            }
        }
    }
}

struct Member<'a> {
    key: &'a str,
    value: &'a str,
    whole: &'a str,
}

fn members_of(object: &str) -> Vec<Member<'_>> {
    let mut members = Vec::new();
    let _ = Cursor::new(object).object(|cursor, key, start| {
        let value = cursor.raw_value()?;
        members.push(Member { key: key.raw, value, whole: &object[start..cursor.position()] });
        Ok(())
    });
    members
}

/// The text before and after a member of an object, without the comma that went with it.
fn without_member(object: &str, member: Range<usize>) -> [&str; 2] {
    let before = &object[..member.start];
    let after = &object[member.end..];
    match before.trim_end().strip_suffix(',') {
        Some(before) => [before, after],
        None => [before, after.trim_start().strip_prefix(',').unwrap_or(after)],
    }
}
