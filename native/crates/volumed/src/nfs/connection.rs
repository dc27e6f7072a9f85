//! Reads a connection's records (RFC 5531, section 11), and runs its calls side by side.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use nfs3_types::rpc::fragment_header;

use super::guest::Connection;
use super::{MAX_DATA, Server, rpc};
use crate::system::{locked, thread_builder};

const MAX_RECORD: usize = MAX_DATA as usize + 4096;

/// Linux closes a connection after five idle minutes, and opens another when it needs one.
const READ_TIMEOUT: Duration = Duration::from_secs(6 * 60);
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);

fn read_record(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut record = Vec::new();
    loop {
        let mut header = [0; 4];
        input.read_exact(&mut header)?;
        let header = fragment_header::from(header);
        let length = header.fragment_length() as usize;
        if length == 0 && !header.eof() || record.len() + length > MAX_RECORD {
            return Err(ErrorKind::InvalidData.into());
        }
        record.reserve(length);
        if input.take(length as u64).read_to_end(&mut record)? < length {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        if header.eof() {
            return Ok(record);
        }
    }
}

pub fn serve(server: &Server, Connection { guest, stream }: &Connection) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(READ_TIMEOUT))?;
    stream.set_write_timeout(Some(WRITE_TIMEOUT))?;
    let (mut input, output) = (BufReader::new(&**stream), &Mutex::new(&**stream));
    thread::scope(|scope| {
        // An idle connection holds no permit.
        while !input.fill_buf()?.is_empty() {
            let Some(permit) = guest.permit() else { break };
            let record = read_record(&mut input)?;
            let is_quick = rpc::is_quick(&record);
            let run = move || {
                let _permit = permit;
                let reply = rpc::answer(server, guest, &record);
                if reply.is_none_or(|reply| locked(output).write_all(&reply).is_err()) {
                    let _ = stream.shutdown(Shutdown::Both);
                }
            };
            if is_quick { run() } else { drop(thread_builder().spawn_scoped(scope, run)?) }
        }
        Ok(())
    })
}
