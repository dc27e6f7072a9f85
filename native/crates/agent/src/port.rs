//! Carries a TCP connection to a port of the guest, also one that listens only on loopback.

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
        let addresses: [IpAddr; 3] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), ADDRESS.into()];
        for address in addresses.into_iter().filter(|_| self.port != AGENT_PORT) {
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
