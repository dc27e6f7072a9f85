//! Carries a TCP connection to a port of the guest, whichever of the guest's addresses its server is bound to.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::boot::network::{ADDRESS, AGENT_PORT};
use crate::call::{Call, Reply, empty_reply};
use crate::error::{Code, Result};
use crate::wire::MAX_DATA_BYTES;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Connect {
    port: u16,
}

impl Connect {
    pub async fn run(self, call: &Call) -> Result<Reply> {
        let mut socket = self.connect().await?;
        socket.set_nodelay(true)?;
        call.send_message(&json!({})).await?;

        let (mut reader, mut writer) = socket.split();
        let to_guest = async {
            // A server may answer and close without reading everything. Its answer must still arrive.
            let mut open = true;
            while let Some(bytes) = call.receive().await {
                open = open && writer.write_all(&bytes).await.is_ok();
            }
            let _ = writer.shutdown().await;
            Ok(())
        };
        let to_host = async {
            let mut buffer = Vec::with_capacity(MAX_DATA_BYTES);
            while reader.read_buf(&mut buffer).await? > 0 {
                call.send_data(0, &buffer).await;
                buffer.clear();
            }
            call.send_end();
            Result::Ok(())
        };
        tokio::try_join!(to_guest, to_host)?;
        empty_reply()
    }

    async fn connect(&self) -> Result<TcpStream> {
        let usual: [IpAddr; 3] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), ADDRESS.into()];
        // The kernel's tables are slow to read, so they come last.
        let tables = ["/proc/self/net/tcp", "/proc/self/net/tcp6"].into_iter();
        let bound = tables.flat_map(|path| listeners(&fs::read_to_string(path).unwrap_or_default(), self.port));
        for address in usual.into_iter().chain(bound).take_while(|_| self.port != AGENT_PORT) {
            // With no listener, a socket that happens to get this port as its own connects to itself.
            if let Ok(socket) = TcpStream::connect((address, self.port)).await
                && socket.local_addr().is_ok_and(|local| local.port() != self.port)
            {
                return Ok(socket);
            }
        }
        Err(Code::Refused.error(format!("nothing in the sandbox listens on port {}", self.port)))
    }
}

/// The addresses that listen on `port`, from a table whose addresses are 32-bit words in the machine's byte order.
fn listeners(table: &str, port: u16) -> Vec<IpAddr> {
    const LISTENING: &str = "0A";
    let suffix = format!(":{port:04X}");
    let address_of = |line: &str| {
        let [_, local, _, LISTENING, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        let hex = local.strip_suffix(&suffix)?;
        let word = |at| u32::from_str_radix(hex.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
        let bytes = (0..hex.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
        let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
        v4.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(|v6| IpAddr::from(v6).to_canonical())).ok()
    };
    table.lines().filter_map(address_of).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_listeners_of_one_port() {
        let table = "sl local_address rem_address st
            0: 0101007F:0BB8 00000000:0000 0A 0
            1: 0201007F:0BB9 00000000:0000 0A 0
            2: 0301007F:0BB8 0100007F:9000 01 0
            3: 000000FD000000000000000007000000:0BB8 00000000000000000000000000000000:0000 0A 0";
        let found: Vec<_> = listeners(table, 3000).iter().map(IpAddr::to_string).collect();
        assert_eq!(found, ["127.0.1.1", "fd00::7"]);
    }
}
