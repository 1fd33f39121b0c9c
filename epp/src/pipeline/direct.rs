//! Direct delivery: Envoy calls the engine, retries on the backup replicas if that call fails, and passes the response
//! through the picker.

use llmgw_epp_core::{
    Error,
    dispatch::Outcome,
    response::{Deadlines, Step},
    trace_context::{PARENT_HEADER, STATE_HEADER},
};

use super::{
    Admitted, Context, EarlyExit, Mode,
    attempt::Attempt,
    ext_proc::{HeaderEdits, Received, ResponseHead},
};

pub(super) async fn run(cx: &mut Context, admitted: Box<Admitted>) -> Result<(), EarlyExit> {
    let mut attempt = forward(cx, admitted);
    loop {
        let wakeup = attempt.next_wakeup(cx);
        let received = cx.ext.receive(wakeup).await;
        let now = cx.hub.clock.now();
        let step = match received {
            Received::Head(head) => on_head(cx, &mut attempt, &head),
            Received::Chunk { bytes, is_last } => attempt.reader.on_body(bytes, is_last, now),
            Received::Wakeup => attempt.on_time(cx),
            Received::ShuttingDown => attempt.reader.interrupt(Error::ShuttingDown),
            Received::Closed => return Err(EarlyExit::ClientLeft),
        };
        let step = cx.writer.reject_plain_after_keep_alive(step);
        let work = attempt.meter(cx, now);
        cx.observe(work);
        let is_over = step.ending.is_some();
        if let Some(ending) = step.ending.clone().or_else(|| attempt.reader.ending_so_far()) {
            cx.conclude(&ending, attempt.engine_status, Outcome::of(&ending));
        }
        cx.journal_progress(now);
        attempt.send(cx, step, now);
        if is_over {
            cx.end_lease();
            return Ok(());
        }
    }
}

/// Hands the request back to Envoy, with the replicas to try. The prompt is not kept.
/// Unboxing `admitted` here keeps it out of the future of a long stream.
fn forward(cx: &mut Context, admitted: Box<Admitted>) -> Attempt {
    let Admitted { request, head, grant, .. } = *admitted;
    let now = cx.hub.clock.now();
    let api = request.api;
    let content_type = request.content_type();
    let cap = cx.billing.cap_for(&request, &grant).map(|cap| cap.tokens);
    let deadlines = Deadlines::new(&cx.hub.settings.timeouts, request.stream && cx.ext.can_stream(), now);
    cx.writer.set_cap(cap);
    cx.log.released(&request, now);
    cx.log.grant = Some(grant.clone());
    let (attempt, body) = Attempt::begin(cx, request, grant, cap, deadlines);
    cx.observe(attempt.reader.work());

    let mut edits = HeaderEdits::removing(head.removed_headers);
    edits.set("content-type", content_type);
    // A third-party gateway routes by the client's host, so `:authority` is left unchanged there.
    if cx.ext.mode() == Mode::OwnEnvoy {
        edits.set(":authority", attempt.grant.replicas[0].host());
    }
    edits.set("content-length", body.len().to_string());
    for (name, value) in attempt.grant.engine_headers(api, attempt.reader.asks_for_stream()) {
        edits.set(name, value);
    }
    if head.needs_engine_path {
        edits.set(":path", api.path());
    }
    if let Some(parent) = cx.trace_parent.take() {
        edits.set(PARENT_HEADER, parent.header);
        if !parent.keeps_state {
            edits.remove(STATE_HEADER);
        }
    }
    cx.ext.forward(edits, &attempt.grant.replicas, body);
    attempt
}

fn on_head(cx: &mut Context, attempt: &mut Attempt, head: &ResponseHead) -> Step {
    // A third-party gateway may have fallen back to an engine outside the grant, which could be running any model.
    let Some(served_by) = head.served_by(&attempt.grant.replicas) else {
        return attempt.reader.interrupt(Error::EngineUnreachable);
    };
    attempt.served_by = served_by;
    attempt.engine_status = head.status();
    cx.log.attempts = served_by + 1;
    cx.proxied_engine = (cx.ext.mode() == Mode::OwnEnvoy).then(|| attempt.replica().address);
    if served_by > 0 {
        cx.hub.dispatch(|dispatcher, now| dispatcher.served_by(attempt.ticket, served_by + 1, now));
    }
    head.read(|engine_head| attempt.reader.on_head(engine_head, head.is_last(), cx.hub.clock.now()))
}
