//! A process's output, from the oldest byte that somebody may still want. Positions count bytes since the start.
//!
//! The reader that is furthest ahead sets the pace and loses nothing. With no reader the process runs freely, and
//! the oldest output makes way.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use crate::wire::MAX_DATA_BYTES;

/// How much a process keeps for a reader that is away or behind.
pub const MAX_KEPT_BYTES: usize = 4 << 20;
const CHUNK_OVERHEAD: usize = 64;
const MERGE_BELOW: usize = 4096;

struct Chunk {
    start: u64,
    channel: u8,
    bytes: Vec<u8>,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

#[derive(Default)]
pub struct Output {
    chunks: VecDeque<Chunk>,
    end: u64,
    /// Some client has received everything before this.
    received: u64,
    /// How far each reader has been sent.
    readers: HashMap<u64, u64>,
    next_reader: u64,
    /// How far the process may run ahead of the leading reader, beyond one frame.
    read_ahead: usize,
    size: usize,
    /// The size of every process's output together.
    total: Rc<Cell<usize>>,
}

pub enum Next {
    Data { channel: u8, bytes: Vec<u8>, end: u64 },
    CaughtUp,
    FellBehind,
}

impl Output {
    pub fn new(total: Rc<Cell<usize>>) -> Self {
        let (chunks, readers) = Default::default();
        Self { chunks, end: 0, received: 0, readers, next_reader: 0, read_ahead: 0, size: 0, total }
    }

    fn start(&self) -> u64 {
        self.chunks.front().map_or(self.end, |chunk| chunk.start)
    }

    fn lead(&self) -> Option<u64> {
        self.readers.values().copied().max()
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn read_ahead(&mut self, bytes: usize) {
        self.read_ahead = bytes;
    }

    pub fn size(&self) -> usize {
        self.size
    }

    fn resize(&mut self, size: usize) {
        self.total.set(self.total.get() + size - self.size);
        self.size = size;
    }

    pub fn wants_more(&self) -> bool {
        self.lead().is_none_or(|lead| self.end - lead < (MAX_DATA_BYTES + self.read_ahead) as u64)
    }

    pub fn append(&mut self, channel: u8, bytes: &[u8]) {
        let mut added = bytes.len();
        match self.chunks.back_mut() {
            Some(last) if last.channel == channel && last.bytes.len() + bytes.len() <= MERGE_BELOW => {
                last.bytes.extend_from_slice(bytes);
            }
            _ => {
                self.chunks.push_back(Chunk { start: self.end, channel, bytes: bytes.to_vec() });
                added += CHUNK_OVERHEAD;
            }
        }
        self.end += bytes.len() as u64;
        self.resize(self.size + added);
        while self.size > MAX_KEPT_BYTES && self.shed() {}
    }

    pub fn can_shed(&self) -> bool {
        let protected_from = self.lead().map_or(self.end, |lead| lead.min(self.received));
        self.chunks.front().is_some_and(|chunk| chunk.end() <= protected_from)
    }

    /// Drops the oldest chunk, unless the leading reader may need it.
    pub fn shed(&mut self) -> bool {
        let allowed = self.can_shed();
        if allowed {
            self.pop();
        }
        allowed
    }

    fn pop(&mut self) {
        if let Some(chunk) = self.chunks.pop_front() {
            self.resize(self.size - chunk.bytes.len() - CHUNK_OVERHEAD);
        }
        if self.chunks.is_empty() {
            self.chunks.shrink_to(4);
        }
    }

    fn drop_unwanted(&mut self) {
        let start = self.start();
        let wanted_from = self.readers.values().copied().filter(|sent| *sent >= start).fold(self.received, u64::min);
        while self.chunks.front().is_some_and(|chunk| chunk.end() <= wanted_from) {
            self.pop();
        }
    }

    /// A new reader, and how many bytes were dropped that no client had received.
    pub fn attach(&mut self) -> (u64, u64) {
        let position = self.received.max(self.start());
        self.next_reader += 1;
        self.readers.insert(self.next_reader, position);
        (self.next_reader, position - self.received)
    }

    pub fn detach(&mut self, reader: u64) {
        self.readers.remove(&reader);
        self.drop_unwanted();
    }

    pub fn next(&mut self, reader: u64) -> Next {
        let Some(sent) = self.readers.get(&reader).copied().filter(|sent| *sent >= self.start()) else {
            return Next::FellBehind;
        };
        let Some(chunk) = self.chunks.get(self.chunks.partition_point(|chunk| chunk.end() <= sent)) else {
            return Next::CaughtUp;
        };
        self.readers.insert(reader, chunk.end());
        let bytes = chunk.bytes[(sent - chunk.start) as usize..].to_vec();
        Next::Data { channel: chunk.channel, bytes, end: chunk.end() }
    }

    /// At most that many of the newest bytes that no client has received, each run with its channel.
    pub fn unread_tail(&self, bytes: usize) -> Vec<(u8, Vec<u8>)> {
        let from = self.received.max(self.end.saturating_sub(bytes as u64));
        let unread = |chunk: &Chunk| chunk.bytes[from.saturating_sub(chunk.start) as usize..].to_vec();
        self.chunks.iter().filter(|chunk| chunk.end() > from).map(|chunk| (chunk.channel, unread(chunk))).collect()
    }

    pub fn mark_received(&mut self, position: u64) {
        self.received = self.received.max(position);
        self.drop_unwanted();
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    static PIECE: [u8; MAX_DATA_BYTES] = [7; MAX_DATA_BYTES];

    fn read_all(output: &mut Output, reader: u64, acknowledge: bool) -> Vec<u8> {
        let mut all = Vec::new();
        while let Next::Data { bytes, end, .. } = output.next(reader) {
            all.extend(bytes);
            if acknowledge {
                output.mark_received(end);
            }
        }
        all
    }

    #[test]
    fn the_next_reader_gets_what_was_not_acknowledged() {
        let mut output = Output::default();
        let (first, _) = output.attach();
        output.append(1, b"seen ");
        assert_eq!(read_all(&mut output, first, true), b"seen ");
        output.append(1, b"in flight ");
        read_all(&mut output, first, false);
        output.detach(first);
        output.append(2, b"unread");
        assert_eq!(output.unread_tail(9), [(1, b"ht ".to_vec()), (2, b"unread".to_vec())]);
        let (second, dropped) = output.attach();
        assert_eq!((read_all(&mut output, second, true), dropped), (b"in flight unread".to_vec(), 0));
        assert_eq!(output.size(), 0);
    }

    #[test]
    fn with_no_reader_the_newest_output_is_kept_and_the_rest_is_counted() {
        let mut output = Output::default();
        for _ in 0..200 {
            assert!(output.wants_more());
            output.append(1, &PIECE);
        }
        output.append(1, b"last");
        assert!(output.size() <= MAX_KEPT_BYTES);
        let (reader, dropped) = output.attach();
        let kept = read_all(&mut output, reader, true);
        assert!(kept.ends_with(b"last"));
        assert_eq!(kept.len() + dropped as usize, 200 * PIECE.len() + 4);
    }

    #[test]
    fn a_lone_slow_reader_holds_the_process_and_cannot_be_robbed() {
        let mut output = Output::default();
        let (reader, _) = output.attach();
        output.append(1, &PIECE);
        assert!(!output.wants_more() && !output.shed());
        assert_eq!(read_all(&mut output, reader, false).len(), PIECE.len());
        assert!(output.wants_more() && !output.shed());
    }

    #[test]
    fn a_stuck_reader_beside_a_live_one_is_left_behind() {
        let total = Rc::new(Cell::new(0));
        let mut output = Output::new(total.clone());
        let ((stuck, _), (live, _)) = (output.attach(), output.attach());
        for _ in 0..200 {
            assert!(output.wants_more());
            output.append(1, &PIECE);
            assert_eq!(read_all(&mut output, live, true).len(), PIECE.len());
            assert!(total.get() <= MAX_KEPT_BYTES);
        }
        assert!(matches!(output.next(stuck), Next::FellBehind));
        assert_eq!(total.get(), 0);
    }
}
