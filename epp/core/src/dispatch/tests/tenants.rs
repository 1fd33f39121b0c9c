//! Tests of the limits on how much memory, how many slots and how much of the prefix index one tenant can take.

use super::*;

const SMALL: &str = "admission: {targetWaitingPerReplica: 0, quietTurn: 0s}\n\
                     limits: {maxRequestBytes: 1KiB, maxQueuedBytes: 4000B, maxConcurrentRequests: 8}";

fn one_replica(settings: &str, slots: u32) -> Fixture {
    Fixture::new(settings, vec![model("m", &["a"], Some(slots))])
}

#[test]
fn paused_uploads_are_evicted_for_other_tenants_in_any_band() {
    for (count, bytes) in [(4, 1000), (8, 0)] {
        let mut fixture = one_replica(SMALL, 100);
        let hog = from(PLATINUM, "hog", 10);
        let paused = Vec::from_iter((0..count).map(|_| fixture.upload(&hog, bytes, false).unwrap().0));
        assert_eq!(fixture.upload(&hog, bytes, false).err(), Some(Error::Overloaded));
        let other = fixture.upload_and_submit(from(BRONZE, "other", 10), 1000).unwrap();
        assert_eq!(fixture.route(other), ["a"]);
        assert_eq!(paused.iter().filter(|upload| fixture.error(**upload) == Some(Error::Displaced)).count(), 1);
    }
}

#[test]
fn an_upload_paused_for_two_seconds_is_evicted_even_for_its_own_tenant() {
    let mut fixture = one_replica(SMALL, 100);
    let (first, open_request) = fixture.upload(&stream(10), 1000, false).unwrap();
    fixture.wait(2.0);
    for _ in 0..4 {
        fixture.upload(&stream(10), 1000, false).unwrap();
    }
    assert_eq!(fixture.error(first), Some(Error::Displaced));
    assert_eq!(fixture.dispatcher.hold_bytes(open_request, 1, true, fixture.now), Err(Error::Displaced));
    fixture.dispatcher.close(open_request);
    assert_eq!(fixture.dispatcher.held_bytes(), 4000);
}

#[test]
fn a_tenant_whose_queued_bodies_fill_the_memory_displaces_no_small_upload() {
    let mut fixture = one_replica(SMALL, 1);
    fixture.send();
    let hog = || from(GOLD, "hog", 10);
    for _ in 0..4 {
        fixture.upload_and_submit(hog(), 900).unwrap();
    }
    let (upload, _) = fixture.upload(&from(GOLD, "other", 10), 400, false).unwrap();
    for pause in [0.0, 2.0] {
        fixture.wait(pause);
        assert_eq!(fixture.upload(&hog(), 10, false).err(), Some(Error::Overloaded));
        assert_eq!(fixture.error(upload), None);
    }
}

#[test]
fn unread_responses_count_towards_a_teams_half_of_envoys_heap() {
    let mut fixture = one_replica("auth: {enabled: true}\nlimits: {maxEnvoyBytes: 256MiB}", 100);
    let hog = || from(GOLD, "hog", 10);
    let mut open_requests = Vec::new();
    for _ in 0..64 {
        let (_, open_request) = fixture.upload(&hog(), 0, true).unwrap();
        let request = fixture.submit("m", hog());
        fixture.token(request);
        fixture.dispatcher.mark_response_long(fixture.tickets[request], open_request);
        open_requests.push(open_request);
    }
    fixture.upload(&hog(), 1, false).map(|(_, open_request)| fixture.dispatcher.close(open_request)).unwrap();
    for _ in 0..2 {
        fixture.wait(2.0);
        fixture.scrape("a", stats(0, 0, 64));
    }
    assert_eq!(fixture.upload(&hog(), 1, false).err(), Some(Error::Overloaded));
    fixture.upload(&from(GOLD, "other", 10), 1, false).unwrap();
    fixture.dispatcher.close(open_requests[0]);
    fixture.upload(&hog(), 1, false).unwrap();
}

#[test]
fn uploads_of_a_high_band_do_not_empty_the_queues_of_lower_ones() {
    let mut fixture = one_replica(SMALL, 1);
    fixture.send();
    let queued = [0; 4].map(|_| fixture.upload_and_submit(from(BRONZE, "other", 10), 1000).unwrap());
    let uploads = [0; 4].map(|_| fixture.upload(&from(PLATINUM, "hog", 10), 1000, false).is_ok());
    assert_eq!(uploads, [true, true, false, false]);
    assert_eq!(queued.iter().filter(|request| fixture.error(**request).is_none()).count(), 2);
}

#[test]
fn a_tenant_whose_requests_fill_the_gateway_leaves_room_for_a_small_one() {
    for slots in [1, 100] {
        let mut fixture = one_replica(SMALL, slots);
        let admitted = (0..20).filter(|_| fixture.upload_and_submit(from(GOLD, "hog", 10), 1).is_ok()).count();
        assert_eq!(admitted, 8);
        fixture.upload_and_submit(from(GOLD, "other", 10), 1).unwrap();
    }
}

#[test]
fn a_request_for_many_choices_waits_in_the_picker_where_other_teams_can_pass_it() {
    let mut fixture = one_replica("", 64);
    let wide = || Demand { sequences: 32, ..from(GOLD, "hog", 10) };
    let requests = [0; 3].map(|_| fixture.submit("m", wide()));
    fixture.token(requests[0]);
    let other = fixture.submit("m", from(GOLD, "other", 10));
    assert_eq!((fixture.route(requests[2]).len(), fixture.route(other).len(), fixture.inflight("a")), (0, 1, 65));
}

#[test]
fn requests_for_many_choices_leave_slots_free_while_another_team_uses_the_model() {
    for (pause, expected) in [(1.0, 32), (10.0, 64)] {
        let mut fixture = one_replica("", 64);
        for tenant in ["other", "hog"] {
            let request = fixture.submit("m", from(GOLD, tenant, 10));
            fixture.finish(request, Outcome::Completed);
        }
        fixture.wait(pause);
        for _ in 0..2 {
            fixture.submit("m", Demand { sequences: 32, ..from(GOLD, "hog", 10) });
        }
        assert_eq!(fixture.inflight("a"), expected);
    }
}

#[test]
fn a_team_holds_at_most_half_of_envoys_heap() {
    let mut fixture = one_replica("auth: {enabled: true}\nlimits: {maxEnvoyBytes: 256MiB}", 100);
    let admitted = (0..10).filter(|_| fixture.upload_and_submit(from(GOLD, "hog", 10), 32 << 20).is_ok()).count();
    assert_eq!(admitted, 4);
    fixture.upload_and_submit(from(GOLD, "other", 10), 32 << 20).unwrap();
}

#[test]
fn a_slot_is_free_when_the_engine_has_finished_a_response_that_is_not_read() {
    let mut fixture = one_replica(SMALL, 2);
    let [unread, running, waiting] = [0; 3].map(|_| fixture.send());
    for request in [unread, running] {
        fixture.token(request);
        fixture.dispatcher.mark_response_long(fixture.tickets[request], OpenRequestId::default());
    }
    fixture.wait(2.0);
    fixture.scrape("a", stats(2, 0, 10));
    assert!(fixture.route(waiting).is_empty(), "the engine is still at work on both");
    fixture.wait(2.0);
    fixture.token(running);
    fixture.scrape("a", stats(1, 0, 20));
    assert_eq!((fixture.route(waiting).len(), fixture.inflight("a")), (1, 2));

    fixture.token(unread);
    fixture.finish(unread, Outcome::Completed);
    assert_eq!(fixture.inflight("a"), 2);
}

#[test]
fn prompts_that_an_engine_refuses_push_nothing_out_of_the_prefix_index() {
    let mut fixture = one_replica("routing: {prefix: {approxTree: {defaultCacheTokens: 10000}}}", 100);
    let prompt = |fill: u8| Demand { prefix: Prefix::of([&[fill; 32_000][..]]), ..stream(8000) };
    let own_request = fixture.submit("m", prompt(0));
    fixture.finish(own_request, Outcome::Completed);
    let refused = [1, 2, 3].map(|fill| fixture.submit("m", prompt(fill)));
    for request in refused {
        fixture.finish(request, Outcome::NoVerdict);
    }
    let again = fixture.submit("m", prompt(0));
    assert!(fixture.decision(again).unwrap().as_ref().unwrap().match_ratio > 0.95);
}
