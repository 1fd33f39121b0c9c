//! Reads a batch of vLLM's or SGLang's KV events. Releases differ on whether an event is a map or a list.

use rmpv::ValueRef;
use xxhash_rust::xxh3::xxh3_64;

use super::tokens;

/// The size limit of a batch. It bounds memory, because each decoded value takes 32 bytes however small it was on the
/// wire.
const MAX_BYTES: usize = 8 << 20;
const MAX_DEPTH: usize = 32;
/// The fields of a `BlockStored` event, in the order in which they follow the event's type when it is sent as a list.
const STORED_FIELDS: &[&str] =
    &["block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium", "lora_name", "extra_keys"];
const REMOVED_FIELDS: &[&str] = &["block_hashes", "medium"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("a batch of KV events cannot be read: {0}")]
pub struct Malformed(&'static str);

/// The KV events of one message from an engine.
#[derive(Debug, PartialEq, Eq)]
pub struct Batch(pub(super) Vec<Event>);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Event {
    Stored(Stored),
    Removed(Vec<u64>),
    Cleared,
    /// The engine's cache does not match prompts block by block from their start, so the index cannot model it.
    Unsupported,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Stored {
    pub(super) parent: Parent,
    pub(super) block_size: usize,
    /// For each block, the engine's hash and the picker's hash of that block's tokens.
    pub(super) blocks: Vec<(u64, u64)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Parent {
    /// The prefix hash at the start of a prompt, which depends on the adapter and the salt.
    Root(u64),
    /// The engine's hash of the preceding block.
    Block(u64),
}

impl Batch {
    pub fn decode(mut payload: &[u8]) -> Result<Self, Malformed> {
        if payload.len() > MAX_BYTES {
            return Err(Malformed("it is larger than 8MiB"));
        }
        let batch = rmpv::decode::read_value_ref_with_max_depth(&mut payload, MAX_DEPTH)
            .map_err(|_| Malformed("it is not MessagePack"))?;
        let events = Fields { value: &batch, order: &["events"] }.get("events").and_then(list);
        let events = events.ok_or(Malformed("it has no list of events"))?.iter().map(read_event);
        events.filter_map(Result::transpose).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Clone, Copy)]
struct Fields<'a> {
    value: &'a ValueRef<'a>,
    /// The field names of a list's items, from the second item on.
    order: &'static [&'static str],
}

impl<'a> Fields<'a> {
    fn find(self, name: &str) -> Option<&'a ValueRef<'a>> {
        match self.value {
            ValueRef::Map(pairs) => pairs.iter().find(|(key, _)| text(key) == Some(name)).map(|(_, value)| value),
            ValueRef::Array(items) if name == "type" => items.first(),
            ValueRef::Array(items) => items.get(1 + self.order.iter().position(|field| *field == name)?),
            _ => None,
        }
    }

    fn get(self, name: &str) -> Option<&'a ValueRef<'a>> {
        self.find(name).filter(|value| **value != ValueRef::Nil)
    }

    fn text(self, name: &str) -> Option<&'a str> {
        self.get(name).and_then(text)
    }

    fn hashes(self) -> Result<Vec<u64>, Malformed> {
        let hashes = self.get("block_hashes").and_then(list).and_then(|all| all.iter().map(hash).collect());
        hashes.ok_or(Malformed("an event has no block hashes"))
    }
}

/// Parses one event. Returns `None` for an event that does not concern the GPU's KV cache.
fn read_event(value: &ValueRef<'_>) -> Result<Option<Event>, Malformed> {
    let kind = Fields { value, order: &[] }.text("type").ok_or(Malformed("an event has no type"))?;
    let fields = Fields { value, order: if kind == "BlockStored" { STORED_FIELDS } else { REMOVED_FIELDS } };
    let is_elsewhere = fields.text("medium").is_some_and(|medium| medium != "GPU") || fields.get("ownership").is_some();
    Ok(match kind {
        "AllBlocksCleared" => Some(Event::Cleared),
        _ if is_elsewhere => None,
        "BlockStored" => Some(read_stored(fields)?.map_or(Event::Unsupported, Event::Stored)),
        "BlockRemoved" => Some(Event::Removed(fields.hashes()?)),
        _ => None,
    })
}

/// Parses a `BlockStored` event. Returns `None` if the engine's cache is not plain full or MLA attention, or if the
/// event's token ids do not map exactly onto its blocks.
fn read_stored(fields: Fields<'_>) -> Result<Option<Stored>, Malformed> {
    let hashes = fields.hashes()?;
    let ids = fields.get("token_ids").and_then(list).ok_or(Malformed("an event has no tokens"))?;
    let block_size = fields.get("block_size").and_then(ValueRef::as_u64).filter(|size| (1..=1 << 20).contains(size));
    let block_size = block_size.ok_or(Malformed("an event has no block size"))? as usize;
    let is_plain = matches!(fields.text("kv_cache_spec_kind"), None | Some("full_attention" | "mla_attention"));
    // SGLang sends numbers of any size as placeholders for media, and pairs for tokens under speculative decoding.
    let ids: Option<Vec<u32>> = ids.iter().map(|id| hash(id).map(|id| id as u32)).collect();
    let Some(ids) = ids.filter(|ids| is_plain && ids.len() == hashes.len() * block_size) else { return Ok(None) };

    let adapter = fields.text("lora_name");
    let extras = fields.get("extra_keys").and_then(list).unwrap_or_default();
    let extras_of = |block: usize| {
        let all = extras.get(block).and_then(list).unwrap_or_default();
        all.get(usize::from(adapter.is_some())..).unwrap_or_default()
    };
    let parent = fields.get("parent_block_hash").map(|parent| hash(parent).ok_or(Malformed("a parent is no hash")));
    let parent = parent.transpose()?;
    let salt_key = extras_of(0).last().and_then(text).filter(|_| parent.is_none());
    let salt = salt_key.or(fields.find("request_cache_salt").or(fields.get("cache_salt")).and_then(text));
    // An extra key other than the adapter and the salt stands for media or embeddings. The content hash of such a block
    // is altered, so that no text prompt can match it.
    let block = |(index, (hash, content)): (usize, (u64, u64))| {
        let is_text = extras_of(index).len() == usize::from(index == 0 && salt_key.is_some());
        (hash, if is_text { content } else { content ^ hash })
    };
    Ok(Some(Stored {
        parent: parent.map_or_else(|| Parent::Root(tokens::root(adapter, salt)), Parent::Block),
        block_size,
        blocks: hashes.into_iter().zip(tokens::content_hashes(&ids, block_size)).enumerate().map(block).collect(),
    }))
}

fn list<'a>(value: &'a ValueRef<'a>) -> Option<&'a [ValueRef<'a>]> {
    value.as_array().map(Vec::as_slice)
}

fn text<'a>(value: &'a ValueRef<'a>) -> Option<&'a str> {
    if let ValueRef::String(text) = value { text.as_str() } else { None }
}

fn hash(value: &ValueRef<'_>) -> Option<u64> {
    match value {
        ValueRef::Integer(number) => number.as_u64().or(number.as_i64().map(|signed| signed as u64)),
        ValueRef::Binary(bytes) => Some(xxh3_64(bytes)),
        _ => None,
    }
}
