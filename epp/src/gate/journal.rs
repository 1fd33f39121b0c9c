//! Batches of usage in a file, from their writing until the controller has stored them.
//!
//! After the header, each batch is its length and its checksum, both little-endian, and then its bytes.

use std::{
    collections::VecDeque,
    fs::File,
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
};

use tracing::warn;
use xxhash_rust::xxh3::xxh3_64;

const HEADER: &[u8] = b"llmgw usage 1\n";
const START: u64 = HEADER.len() as u64;
const FRAME_BYTES: u64 = 16;
/// Waits in memory while the file is full or failing.
const MAX_OVERFLOW_BYTES: usize = 4 << 20;

pub(super) struct Journal {
    file: File,
    max_bytes: u64,
    /// What lies before this has been stored.
    head: u64,
    end: u64,
    overflow: VecDeque<Vec<u8>>,
    overflow_bytes: usize,
    is_failing: bool,
}

impl Journal {
    /// What an earlier run left is delivered again from its start. Without a directory, the file has no name.
    pub(super) fn open(directory: Option<&Path>, max_bytes: u64) -> io::Result<Self> {
        let file = directory.map_or_else(tempfile::tempfile, |directory| {
            let path = directory.join("usage.journal");
            File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
        })?;
        file.try_lock().map_err(|_| io::Error::other("another picker is using it"))?;
        let (length, mut header) = (file.metadata()?.len(), [0; HEADER.len()]);
        if length < START {
            file.write_all_at(HEADER, 0)?;
        } else if file.read_exact_at(&mut header, 0).is_err() || header != HEADER {
            return Err(io::Error::other("it was written by a newer llmgw, or is not a journal"));
        }
        let (overflow, end) = (VecDeque::new(), length.max(START));
        let mut journal = Self { file, max_bytes, head: START, end, overflow, overflow_bytes: 0, is_failing: false };
        let mut whole = START;
        while let Some(batch) = journal.batch_at(whole)? {
            whole += FRAME_BYTES + batch.len() as u64;
        }
        journal.cut(whole).map(|()| journal)
    }

    /// Returns false if there is no room for it anywhere.
    pub(super) fn append(&mut self, batch: Vec<u8>) -> bool {
        self.write_overflow();
        let has_room = self.overflow_bytes + batch.len() <= MAX_OVERFLOW_BYTES;
        if has_room {
            self.overflow_bytes += batch.len();
            self.overflow.push_back(batch);
            self.write_overflow();
        }
        has_room
    }

    /// The oldest batches: at least one if there is any, and no more once they come to `bytes`.
    pub(super) fn peek(&mut self, bytes: usize) -> io::Result<Vec<Vec<u8>>> {
        let (mut batches, mut offset) = (Vec::new(), self.head);
        while offset < self.end && offset - self.head < bytes as u64 {
            let Some(batch) = self.batch_at(offset)? else { return self.cut(offset).map(|()| batches) };
            offset += FRAME_BYTES + batch.len() as u64;
            batches.push(batch);
        }
        Ok(if batches.is_empty() { self.overflow.front().cloned().into_iter().collect() } else { batches })
    }

    /// Forgets the oldest batches, which have these lengths. They may have moved into the file since they were read.
    pub(super) fn acknowledge(&mut self, lengths: &[usize]) {
        for length in lengths {
            if self.head < self.end {
                self.head += FRAME_BYTES + *length as u64;
            } else {
                self.overflow_bytes -= self.overflow.pop_front().map_or(0, |batch| batch.len());
            }
        }
        if self.head == self.end && self.file.set_len(START).is_ok() {
            (self.head, self.end) = (START, START);
        }
        self.write_overflow();
    }

    pub(super) fn waiting_bytes(&self) -> u64 {
        self.end - self.head + self.overflow_bytes as u64
    }

    fn write_overflow(&mut self) {
        // The file shrinks only when all of it is delivered, so a part is kept for what comes while that goes on.
        let limit = if self.head == START { self.max_bytes - self.max_bytes / 8 } else { self.max_bytes };
        while let Some(batch) =
            self.overflow.front().filter(|batch| self.end + FRAME_BYTES + batch.len() as u64 <= limit)
        {
            let frame = [&(batch.len() as u64).to_le_bytes()[..], &xxh3_64(batch).to_le_bytes(), batch].concat();
            let written = self.file.write_all_at(&frame, self.end).and_then(|()| self.file.sync_data());
            if let (false, Err(error)) = (std::mem::replace(&mut self.is_failing, written.is_err()), written) {
                warn!(%error, "the usage journal cannot be written; keeping records in memory");
            }
            if self.is_failing {
                return;
            }
            (self.end, self.overflow_bytes) = (self.end + frame.len() as u64, self.overflow_bytes - batch.len());
            self.overflow.pop_front();
        }
    }

    /// `None` at the end, and for a batch that is torn or damaged.
    fn batch_at(&self, offset: u64) -> io::Result<Option<Vec<u8>>> {
        let Some(room) = self.end.checked_sub(offset + FRAME_BYTES) else { return Ok(None) };
        let mut frame = [[0; 8]; 2];
        self.file.read_exact_at(frame.as_flattened_mut(), offset)?;
        let [length, checksum] = frame.map(u64::from_le_bytes);
        if length > room {
            return Ok(None);
        }
        let mut batch = vec![0; length as usize];
        self.file.read_exact_at(&mut batch, offset + FRAME_BYTES)?;
        Ok((xxh3_64(&batch) == checksum).then_some(batch))
    }

    fn cut(&mut self, end: u64) -> io::Result<()> {
        if end < self.end {
            warn!(bytes = self.end - end, "the end of the usage journal is damaged, and is given up");
        }
        self.end = end;
        self.file.set_len(end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(journal: &mut Journal) -> Vec<Vec<u8>> {
        let next = || {
            let batches = journal.peek(100).unwrap();
            journal.acknowledge(&Vec::from_iter(batches.iter().map(Vec::len)));
            Some(batches).filter(|batches| !batches.is_empty())
        };
        std::iter::from_fn(next).flatten().collect()
    }

    #[test]
    fn a_torn_end_costs_only_the_last_batch() {
        let directory = tempfile::tempdir().unwrap();
        let open = || Journal::open(Some(directory.path()), 1 << 20);
        let mut journal = open().unwrap();
        assert!((1..=3).all(|number| journal.append(vec![number; 80])));
        assert!(open().is_err());
        journal.file.set_len(journal.end - 1).unwrap();
        drop(journal);
        let mut journal = open().unwrap();
        assert!(journal.append(vec![4; 80]));
        assert_eq!(drain(&mut journal), [1, 2, 4].map(|number| vec![number; 80]));
        assert_eq!(journal.file.metadata().unwrap().len(), START);
    }

    #[test]
    fn a_full_journal_keeps_its_oldest_batches_in_order() {
        let mut journal = Journal::open(None, 2 << 20).unwrap();
        let kept =
            Vec::from_iter((0..9).map(|number| vec![number; 1_000_000]).filter(|batch| journal.append(batch.clone())));
        assert_eq!(kept.len(), 5);
        assert!(journal.file.metadata().unwrap().len() <= 2 << 20);
        assert!(drain(&mut journal) == kept && journal.waiting_bytes() == 0);
    }
}
