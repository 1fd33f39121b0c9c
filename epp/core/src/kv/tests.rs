//! Tests of parsing KV cache events and indexing their blocks.

use llmgw_config::EngineKind;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{events::Event, *};

const CACHE_TOKENS: u64 = 16;

fn recorded(lines: &str) -> Vec<Vec<u8>> {
    lines.lines().map(|line| hex::decode(line).unwrap()).collect()
}

fn tokens(ids: impl IntoIterator<Item = u32>, size: usize, adapter: Option<&str>, salt: Option<&str>) -> Tokens {
    let response = json!({"tokens": Vec::from_iter(ids)}).to_string();
    Tokens::read(response.as_bytes(), "m".into(), &[size], adapter, salt).unwrap()
}

fn batch(events: Value) -> Batch {
    Batch::decode(&rmp_serde::to_vec(&json!([1.5, events, 0])).unwrap()).unwrap()
}

/// A `BlockStored` event with blocks of two tokens, whose ids count up from `first`. A block's hash is its first
/// token's id plus 100.
fn stored(first: u32, blocks: u32, parent: Option<u32>) -> Value {
    let hashes = (0..blocks).map(|block| 100 + first + 2 * block);
    let ids = first..first + 2 * blocks;
    json!({"type": "BlockStored", "block_hashes": Vec::from_iter(hashes), "parent_block_hash": parent,
        "token_ids": Vec::from_iter(ids), "block_size": 2, "medium": "GPU"})
}

fn removed(hash: u32) -> Value {
    json!({"type": "BlockRemoved", "block_hashes": [hash]})
}

fn feed(index: &mut PreciseIndex, events: Value) {
    assert!(!index.apply(index.next_batch, batch(events), CACHE_TOKENS, 100));
}

fn cached(index: &PreciseIndex, ids: std::ops::Range<u32>) -> Option<u64> {
    index.cached_tokens(&tokens(ids, 2, None, None))
}

#[test]
fn recorded_events_match_their_own_prompts_and_no_other_adapter_or_salt() {
    let plain = recorded(include_str!("../../recordings/vllm/kv-events.hex"));
    let lora = recorded(include_str!("../../recordings/vllm/kv-events-lora.hex"));
    for (payload, size, adapter, salt) in
        [(&plain[0], 128, None, None), (&plain[1], 128, None, Some("tenant-a")), (&lora[0], 32, Some("a1"), Some("s"))]
    {
        let raw: Value = rmp_serde::from_slice(payload).unwrap();
        let ids: Vec<u32> = serde_json::from_value(raw[1][0]["token_ids"].clone()).unwrap();
        let mut index = PreciseIndex::default();
        index.apply(0, Batch::decode(payload).unwrap(), 0, 100);
        let cached = |adapter, salt| index.cached_tokens(&tokens(ids.iter().copied().chain([1]), size, adapter, salt));
        assert_eq!(cached(adapter, salt), Some(2 * size as u64));
        assert_eq!((cached(adapter, Some("other")), cached(Some("other"), salt)), (Some(0), Some(0)));
    }

    let mut index = PreciseIndex::default();
    let sizes = (0..).zip(&plain).map(|(number, payload)| {
        assert!(!index.apply(number, Batch::decode(payload).unwrap(), 1000, 100) && index.is_trusted());
        index.len()
    });
    let sizes = Vec::from_iter(sizes);
    assert_eq!((&sizes[..2], sizes.last()), (&[2, 4][..], Some(&0)), "{sizes:?}");
}

#[test]
fn list_and_map_encodings_and_sglang_salts_are_parsed() {
    let expected = batch(json!([stored(0, 1, None), removed(7), {"type": "AllBlocksCleared"}]));
    let lists = json!([["BlockStored", [100], null, [0, 1], 2, null], ["BlockRemoved", [7]], ["AllBlocksCleared"]]);
    assert_eq!(batch(lists.clone()), expected);
    assert_eq!(Batch::decode(&rmp_serde::to_vec(&json!({"ts": 1, "events": lists})).unwrap()), Ok(expected));

    let mut vllm = stored(0, 1, None);
    let mut sglang = stored(0, 1, None);
    vllm["extra_keys"] = json!([["s"]]);
    sglang["cache_salt"] = json!("s");
    assert_eq!(batch(json!([vllm])), batch(json!([sglang])));
    sglang["medium"] = "CPU_PINNED".into();
    assert_eq!(batch(json!([sglang, {"type": "SomethingNew"}])).0, []);
}

#[test]
fn a_block_stays_until_its_last_copy_is_removed_and_a_prompts_last_token_never_counts_as_cached() {
    let mut index = PreciseIndex::default();
    assert_eq!(cached(&index, 0..9), None);
    feed(&mut index, json!([stored(0, 2, None), stored(4, 1, Some(102)), stored(4, 1, Some(102)), removed(104)]));
    assert_eq!([cached(&index, 0..9), cached(&index, 0..6), cached(&index, 2..9)], [Some(6), Some(4), Some(0)]);
    feed(&mut index, json!([removed(104), removed(999)]));
    assert_eq!(cached(&index, 0..9), Some(4));
}

#[test]
fn an_in_flight_prompt_counts_as_cached_before_its_events_arrive() {
    let mut index = PreciseIndex::default();
    let sent = tokens(0..9, 2, None, None);
    feed(&mut index, json!([stored(0, 1, None)]));
    index.sent(&sent);
    assert_eq!(cached(&index, 0..20), Some(8));
    index.ended(&sent);
    assert_eq!(cached(&index, 0..20), Some(2));
}

#[test]
fn after_lost_events_the_index_is_trusted_once_the_cache_turns_over_and_relearns_surviving_blocks() {
    let mut index = PreciseIndex::default();
    feed(&mut index, json!([stored(0, 3, None)]));
    assert!(index.apply(5, batch(json!([stored(50, 1, None)])), CACHE_TOKENS, 100));
    feed(&mut index, json!([stored(60, 20, Some(999))]));
    assert_eq!(cached(&index, 50..53), None, "blocks of an unknown parent teach it nothing");
    let sent = tokens(0..21, 2, None, None);
    index.sent(&sent);
    feed(&mut index, json!([stored(6, 7, Some(104))]));
    index.ended(&sent);
    assert_eq!((cached(&index, 0..30), cached(&index, 0..5)), (Some(20), Some(4)));
    feed(&mut index, Value::from_iter((104..120).step_by(2).map(removed)));
    assert_eq!((cached(&index, 0..30), index.len()), (Some(0), 1));
}

#[test]
fn media_blocks_sliding_window_attention_and_an_overfull_index_never_give_a_match() {
    let mut index = PreciseIndex::default();
    let mut image = stored(0, 2, None);
    let mut window = stored(8, 1, None);
    image["extra_keys"] = json!([null, [["id", 0]]]);
    window["kv_cache_spec_kind"] = json!("sliding_window");
    feed(&mut index, json!([image]));
    assert_eq!(cached(&index, 0..9), Some(2));
    assert!(index.apply(1, batch(json!([stored(20, 101, None)])), CACHE_TOKENS, 100));
    assert_eq!((cached(&index, 0..9), index.len()), (None, 0));
    assert_eq!(batch(json!([window])).0, [Event::Unsupported]);
    feed(&mut index, json!([window, {"type": "AllBlocksCleared"}, stored(0, 2, None)]));
    assert_eq!(cached(&index, 0..9), None);
}

#[test]
fn the_event_ports_are_read_from_vllms_and_sglangs_responses() {
    let read = |engine, response: Value| EventSource::read(engine, response.to_string().as_bytes());
    let rank = json!({"endpoint": "tcp://*:5557", "replay_endpoint": "tcp://[::1]:5558"});
    assert_eq!(read(EngineKind::Vllm, json!({"0": rank})), Ok(EventSource { port: 5557, replay_port: Some(5558) }));
    assert_eq!(read(EngineKind::Vllm, json!({"0": rank, "1": rank})), Err(EventSourceError::SeveralRanks));
    assert_eq!(read(EngineKind::Vllm, json!({"0": {"endpoint": "ipc://x:1"}})), Err(EventSourceError::Unnamed));
    let info = json!({"kv_events": {"endpoint_port_base": 5557, "dp_size": 1}});
    assert_eq!(read(EngineKind::Sglang, info), Ok(EventSource { port: 5557, replay_port: None }));
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn a_damaged_batch_is_refused_or_indexes_no_more_blocks_than_the_original(damage in prop::collection::vec((0..400usize, any::<u8>()), 1..4)) {
        let mut payload = recorded(include_str!("../../recordings/vllm/kv-events-lora.hex")).swap_remove(0);
        let length = payload.len();
        for (at, byte) in damage {
            payload[at % length] = byte;
        }
        if let Ok(batch) = Batch::decode(&payload) {
            let mut index = PreciseIndex::default();
            index.apply(0, batch, 0, 100);
            prop_assert!(index.len() <= 2);
        }
    }
}
