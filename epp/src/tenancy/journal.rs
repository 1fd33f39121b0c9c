//! An on-disk queue that keeps batches of usage until the controller has stored them.
//!
//! After its header, the file has one [frame](super::frames) for each batch. Frames wait in memory while the file is
//! full or cannot be written.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use tracing::{error, info, warn};

use super::frames::{self, MAX_FRAME_BYTES};

const HEADER: &[u8] = b"llmgw usage 1\n";
const HEADER_BYTES: u64 = HEADER.len() as u64;
/// The approximate number of bytes that one read returns.
const SEGMENT_BYTES: usize = 256 << 10;
/// The in-memory limit. While the file cannot be written, the file's own limit applies if it is larger.
const MIN_MEMORY_BYTES: u64 = 4 << 20;
/// The size limit of the file in which corrupt bytes are kept.
const MAX_DAMAGED_BYTES: u64 = 16 << 20;

/// A byte offset among all the frames of one run, whether they are in the file or in memory.
pub(crate) type Position = u64;

pub(super) struct Journal {
    file: File,
    /// Where damaged bytes are kept.
    damaged_path: Option<PathBuf>,
    max_bytes: u64,
    /// The positions of the file's first frame and of its end.
    file_start: Position,
    file_end: Position,
    /// The controller has stored everything before this position.
    head: Position,
    /// The frames that follow the file's last frame and have not been written yet. Each element holds one or more.
    in_memory: VecDeque<Vec<u8>>,
    memory_bytes: u64,
    has_header: bool,
    pub(super) is_failing: bool,
    pub(super) damaged_bytes: u64,
}

/// The consecutive batches that one read of the journal returns.
pub(super) struct Segment {
    pub(super) batches: Vec<Vec<u8>>,
    damaged: Vec<u8>,
    pub(super) end: Position,
}

impl Journal {
    /// Batches from an earlier run are delivered again. Without a directory, an anonymous temporary file is used.
    pub(super) fn open(directory: Option<&Path>, max_bytes: u64) -> io::Result<Self> {
        let path = directory.map(|directory| directory.join("usage.journal"));
        let file = match &path {
            Some(path) => File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?,
            None => tempfile::tempfile()?,
        };
        file.try_lock().map_err(|_| io::Error::other("another picker is using it"))?;
        let mut header = [0; HEADER.len()];
        let length = file.metadata()?.len();
        if length >= HEADER_BYTES {
            file.read_exact_at(&mut header, 0)?;
        }
        // Only a newer version is refused. Any other unexpected header counts as corrupt, and the frames after it may
        // still be valid.
        if let Some([version, _]) = header.strip_prefix(b"llmgw usage ")
            && (b'2'..=b'9').contains(version)
        {
            return Err(io::Error::other("it was written by a newer llmgw"));
        }
        let mut journal = Self {
            file,
            damaged_path: path.map(|path| path.with_extension("journal.damaged")),
            max_bytes,
            file_start: 0,
            file_end: length.saturating_sub(HEADER_BYTES),
            head: 0,
            in_memory: VecDeque::new(),
            memory_bytes: 0,
            has_header: header == HEADER,
            is_failing: false,
            damaged_bytes: 0,
        };
        // A full disk must not keep the gateway from starting.
        let written = journal.write_header();
        journal.record_write_result(&written);
        Ok(journal)
    }

    /// Returns false if there is no room for these frames anywhere.
    pub(super) fn append(&mut self, frames: Vec<u8>) -> bool {
        self.write_out();
        let has_room = self.memory_bytes + frames.len() as u64 <= self.memory_limit();
        if has_room {
            self.memory_bytes += frames.len() as u64;
            self.in_memory.push_back(frames);
            self.write_out();
        }
        has_room
    }

    /// Reads the next batches from `start`, or from the oldest unacknowledged batch if that is later.
    pub(super) fn read(&self, start: Position) -> io::Result<Segment> {
        let start = start.max(self.head);
        let (bytes, reach_the_end) =
            if start < self.file_end { self.read_file(start)? } else { (self.read_memory(start), true) };
        let parsed = frames::parse(&bytes, reach_the_end);
        let batches = parsed.batches.into_iter().map(Vec::from).collect();
        Ok(Segment { batches, damaged: parsed.damaged, end: start + parsed.length as u64 })
    }

    /// Removes the batches of `segment`, which the controller has stored. They may have moved from memory into the file
    /// since they were read.
    pub(super) fn acknowledge(&mut self, segment: &Segment) {
        self.keep_damaged(&segment.damaged);
        self.head = segment.end;
        while self.head > self.file_end
            && let Some(frames) = self.in_memory.pop_front()
        {
            self.memory_bytes -= frames.len() as u64;
            self.file_end += frames.len() as u64;
        }
        if self.head == self.file_end {
            self.file_start = self.head;
            // If this fails, later frames overwrite the old ones, and the controller skips any that it has.
            let _ = self.file.set_len(HEADER_BYTES);
        }
        self.write_out();
    }

    pub(super) fn head(&self) -> Position {
        self.head
    }

    pub(super) fn waiting_bytes(&self) -> u64 {
        self.file_end + self.memory_bytes - self.head
    }

    /// Whether undelivered batches take more than half of the file's size limit.
    pub(super) fn is_filling(&self) -> bool {
        self.waiting_bytes() > self.max_bytes / 2
    }

    fn memory_limit(&self) -> u64 {
        if self.is_failing { self.max_bytes.max(MIN_MEMORY_BYTES) } else { MIN_MEMORY_BYTES }
    }

    /// Reads the file from `start`, and also returns whether the bytes reach the end of the file.
    fn read_file(&self, start: Position) -> io::Result<(Vec<u8>, bool)> {
        let left = self.file_end - start;
        let mut bytes = vec![0; left.min((SEGMENT_BYTES + MAX_FRAME_BYTES) as u64) as usize];
        match self.file.read_exact_at(&mut bytes, HEADER_BYTES + start - self.file_start) {
            // The file was truncated from outside. The rest of the buffer stays zero and is parsed as corrupt bytes.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            read => read?,
        }
        let reach_the_end = bytes.len() as u64 == left;
        Ok((bytes, reach_the_end))
    }

    fn read_memory(&self, start: Position) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut position = self.file_end;
        for frames in &self.in_memory {
            if bytes.len() >= SEGMENT_BYTES {
                break;
            }
            if position >= start {
                bytes.extend_from_slice(frames);
            }
            position += frames.len() as u64;
        }
        bytes
    }

    /// Moves batches from memory into the file, for as long as they fit.
    pub(super) fn write_out(&mut self) {
        // The file shrinks only once it is fully delivered, so some space is kept for batches that arrive during
        // delivery.
        let limit = if self.head == self.file_start { self.max_bytes - self.max_bytes / 8 } else { self.max_bytes };
        while let Some(length) = self.in_memory.front().map(|frames| frames.len() as u64) {
            let offset = HEADER_BYTES + self.file_end - self.file_start;
            if offset + length > limit {
                return;
            }
            let written = self.write_header().and_then(|()| {
                self.file.write_all_at(&self.in_memory[0], offset)?;
                self.file.sync_data()
            });
            self.record_write_result(&written);
            if written.is_err() {
                let _ = self.file.set_len(offset);
                return;
            }
            self.in_memory.pop_front();
            self.file_end += length;
            self.memory_bytes -= length;
        }
    }

    fn write_header(&mut self) -> io::Result<()> {
        if !self.has_header {
            self.file.write_all_at(HEADER, 0)?;
            self.has_header = true;
        }
        Ok(())
    }

    fn record_write_result(&mut self, written: &io::Result<()>) {
        match (self.is_failing, written) {
            (false, Err(error)) => error!(%error, "the usage journal cannot be written; keeping records in memory"),
            (true, Ok(())) => info!("the usage journal can be written again"),
            _ => {}
        }
        self.is_failing = written.is_err();
    }

    fn keep_damaged(&mut self, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        self.damaged_bytes += bytes.len() as u64;
        let keep = |path: &PathBuf| {
            let mut file = File::options().append(true).create(true).mode(0o600).open(path)?;
            if file.metadata()?.len() < MAX_DAMAGED_BYTES { file.write_all(bytes) } else { Ok(()) }
        };
        let kept_in = self.damaged_path.as_ref().filter(|path| keep(path).is_ok());
        let kept_in = kept_in.map(|path| path.display().to_string());
        warn!(bytes = bytes.len(), kept_in, "a part of the usage journal is damaged, and its records are lost");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn append(journal: &mut Journal, batch: &[u8]) -> bool {
        let mut frames = Vec::new();
        frames::append(&mut frames, batch);
        journal.append(frames)
    }

    fn drain(journal: &mut Journal) -> Vec<Vec<u8>> {
        let mut batches = Vec::new();
        while journal.waiting_bytes() > 0 {
            let segment = journal.read(0).unwrap();
            journal.acknowledge(&segment);
            batches.extend(segment.batches);
        }
        batches
    }

    #[test]
    fn a_truncated_journal_loses_only_the_last_batch() {
        let directory = tempfile::tempdir().unwrap();
        let open = || Journal::open(Some(directory.path()), 1 << 20);
        let mut journal = open().unwrap();
        assert!((1..=3).all(|number| append(&mut journal, &[number; 80])));
        assert!(open().is_err());
        journal.file.set_len(HEADER_BYTES + journal.file_end - 1).unwrap();
        drop(journal);
        let mut journal = open().unwrap();
        assert!(append(&mut journal, &[4; 80]));
        assert_eq!(drain(&mut journal), [1, 2, 4].map(|number| vec![number; 80]));
        assert_eq!(journal.file.metadata().unwrap().len(), HEADER_BYTES);
    }

    #[test]
    fn damage_to_the_header_or_to_megabytes_of_frames_costs_only_what_it_touches() {
        let directory = tempfile::tempdir().unwrap();
        let open = || Journal::open(Some(directory.path()), 16 << 20).unwrap();
        let mut journal = open();
        assert!((0..50).all(|number| append(&mut journal, &vec![number; 99_984])));
        journal.file.write_all_at(b"L", 0).unwrap();
        journal.file.write_all_at(&vec![0; 2_000_000], HEADER_BYTES + 1_000_000).unwrap();
        drop(journal);
        let mut journal = open();
        let kept = Vec::from_iter(drain(&mut journal).iter().map(|batch| batch[0]));
        assert_eq!(kept, Vec::from_iter((0..10).chain(30..50)));
        let set_aside = std::fs::metadata(directory.path().join("usage.journal.damaged")).unwrap().len();
        assert_eq!((journal.damaged_bytes, set_aside), (2_000_000, 2_000_000));
    }

    #[test]
    fn a_file_that_cannot_be_written_loses_nothing_while_memory_holds_it() {
        let directory = tempfile::tempdir().unwrap();
        let mut journal = Journal::open(Some(directory.path()), 16 << 20).unwrap();
        let read_only = File::open(directory.path().join("usage.journal")).unwrap();
        let writable = std::mem::replace(&mut journal.file, read_only);
        assert!((0..30).all(|number| append(&mut journal, &vec![number; 500_000])) && journal.is_failing);

        let first = journal.read(0).unwrap();
        journal.file = writable;
        assert!(append(&mut journal, &[30]) && !journal.is_failing);
        journal.acknowledge(&first);
        let all = first.batches.into_iter().chain(drain(&mut journal));
        assert_eq!(Vec::from_iter(all.map(|batch| batch[0])), Vec::from_iter(0..=30));
    }

    #[test]
    fn a_full_journal_keeps_its_oldest_batches_in_order() {
        let mut journal = Journal::open(None, 2 << 20).unwrap();
        let all = (0..9).map(|number| vec![number; 1_000_000]);
        let kept = Vec::from_iter(all.filter(|batch| append(&mut journal, batch)));
        assert_eq!(kept.len(), 5);
        assert!(journal.file.metadata().unwrap().len() <= 2 << 20);
        assert!(drain(&mut journal) == kept && journal.waiting_bytes() == 0);
    }
}
