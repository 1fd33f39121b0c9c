//! The frames of the usage journal: a length and a checksum, both little-endian, and then a batch's bytes.

use xxhash_rust::xxh3::xxh3_64;

const HEAD_BYTES: usize = 16;
/// The largest size of a frame. A length field that implies a larger frame is corrupt.
pub(super) const MAX_FRAME_BYTES: usize = 1 << 20;

pub(super) fn append(frames: &mut Vec<u8>, batch: &[u8]) {
    frames.extend_from_slice(&(batch.len() as u64).to_le_bytes());
    frames.extend_from_slice(&xxh3_64(batch).to_le_bytes());
    frames.extend_from_slice(batch);
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Parsed<'a> {
    pub(super) batches: Vec<&'a [u8]>,
    /// The corrupt bytes between valid frames.
    pub(super) damaged: Vec<u8>,
    /// The number of bytes that were consumed.
    pub(super) length: usize,
}

/// Parses frames, and skips corrupt bytes up to the next valid frame. If `reach_the_end` is false, more data follows
/// `bytes`, so parsing stops where a frame could extend past them.
pub(super) fn parse(bytes: &[u8], reach_the_end: bool) -> Parsed<'_> {
    let last_start = if reach_the_end { bytes.len() } else { bytes.len().saturating_sub(MAX_FRAME_BYTES) };
    let mut parsed = Parsed::default();
    while parsed.length < last_start {
        let rest = &bytes[parsed.length..];
        if let Some(batch) = batch_at_start(rest) {
            parsed.batches.push(batch);
            parsed.length += HEAD_BYTES + batch.len();
        } else {
            parsed.damaged.push(rest[0]);
            parsed.length += 1;
        }
    }
    parsed
}

fn batch_at_start(bytes: &[u8]) -> Option<&[u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let length = usize::try_from(u64::from_le_bytes(*length)).ok()?;
    let batch = rest.get(..length).filter(|_| (1..=MAX_FRAME_BYTES - HEAD_BYTES).contains(&length))?;
    (xxh3_64(batch) == u64::from_le_bytes(*checksum)).then_some(batch)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_bit_costs_one_batch_and_its_bytes_are_kept() {
        let batches = [1, 2, 3].map(|number| vec![number; 20]);
        let mut whole = Vec::new();
        for batch in &batches {
            append(&mut whole, batch);
        }
        for bit in 0..whole.len() * 8 {
            let mut bytes = whole.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            let hit = bit / 8 / 36;
            let mut expected = Vec::from_iter(batches.iter().map(Vec::as_slice));
            expected.remove(hit);
            let damaged = bytes[hit * 36..][..36].to_vec();
            assert_eq!(parse(&bytes, true), Parsed { batches: expected, damaged, length: whole.len() }, "bit {bit}");
        }
    }
}
