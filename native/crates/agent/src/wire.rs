//! The framing. Snapshots carry this agent for ever, so none of these numbers may change.

/// Each side's first bytes: a name and a 32-bit protocol version.
pub const GREETING: [u8; 8] = *b"aenv\0\0\0\x01";
pub const HEADER_BYTES: usize = 10;
pub const MAX_PAYLOAD_BYTES: usize = 4 << 20;
pub const MAX_DATA_BYTES: usize = 64 << 10;
/// A side may send on a call while the cost of its unacknowledged frames is below this.
pub const WINDOW: u64 = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Open = 1,
    Data = 2,
    End = 3,
    Message = 4,
    Done = 5,
    Fail = 6,
    Acknowledge = 7,
    Cancel = 8,
}

#[derive(Debug, PartialEq)]
pub struct Header {
    pub kind: Kind,
    pub channel: u8,
    pub call: u32,
    pub length: usize,
}

/// What a frame takes from the window. The surcharge bounds the number of tiny frames.
pub fn cost(payload_bytes: usize) -> u64 {
    payload_bytes as u64 + 64
}

impl Header {
    /// None for what a host may not send.
    pub fn parse(bytes: [u8; HEADER_BYTES]) -> Option<Self> {
        let [kind, channel, c0, c1, c2, c3, length @ ..] = bytes;
        let (kind, limit) = match kind {
            1 => (Kind::Open, MAX_PAYLOAD_BYTES),
            2 => (Kind::Data, MAX_DATA_BYTES),
            3 => (Kind::End, 0),
            7 => (Kind::Acknowledge, 4),
            8 => (Kind::Cancel, 0),
            _ => return None,
        };
        let length = u32::from_be_bytes(length) as usize;
        (length <= limit).then_some(Self { kind, channel, call: u32::from_be_bytes([c0, c1, c2, c3]), length })
    }

    pub fn write(&self, buffer: &mut Vec<u8>) {
        buffer.extend([self.kind as u8, self.channel]);
        buffer.extend(self.call.to_be_bytes());
        buffer.extend((self.length as u32).to_be_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_has_the_released_layout() {
        let header = Header { kind: Kind::Data, channel: 2, call: 0x0102_0304, length: 0x0506 };
        let bytes = [2, 2, 1, 2, 3, 4, 0, 0, 5, 6];
        let mut written = Vec::new();
        header.write(&mut written);
        assert_eq!(written, bytes);
        assert_eq!(Header::parse(bytes), Some(header));
    }

    #[test]
    fn oversized_and_unknown_frames_are_refused() {
        assert_eq!(Header::parse([2, 0, 0, 0, 0, 1, 0, 1, 0, 1]), None);
        assert_eq!(Header::parse([1, 0, 0, 0, 0, 1, 255, 255, 255, 255]), None);
        assert_eq!(Header::parse([9, 0, 0, 0, 0, 1, 0, 0, 0, 0]), None);
    }
}
