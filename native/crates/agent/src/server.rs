//! Accepts the host's connections, and sorts their frames into calls.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::boot::network::{self, GATEWAY};
use crate::call::{Call, Outbox};
use crate::error::{Code, Result, warn};
use crate::request::Request;
use crate::tasks::{Changes, Owned};
use crate::wire::{self, Header, Kind};
use crate::{Agent, recovery, request};

const MAX_CALLS: usize = 8192;

/// Connections are numbered as they arrive. Those before the one that initializes belong to an earlier host.
#[derive(Default)]
struct Cutoff {
    first_live: Cell<u64>,
    changes: Changes,
}

struct Connection {
    number: u64,
    agent: Rc<Agent>,
    cutoff: Rc<Cutoff>,
    outbox: Rc<Outbox>,
    calls: RefCell<HashMap<u32, (Rc<Call>, Owned)>>,
}

pub async fn listen(agent: Rc<Agent>) -> Result<()> {
    let listener = TcpListener::from_std(network::listen()?)?;
    recovery::close_first(&listener);
    let cutoff = Rc::new(Cutoff::default());
    for number in 0.. {
        match listener.accept().await {
            Ok((socket, peer)) if peer.ip() == GATEWAY => {
                let (outbox, calls) = Default::default();
                let connection = Connection { number, agent: agent.clone(), cutoff: cutoff.clone(), outbox, calls };
                tokio::task::spawn_local(Rc::new(connection).serve(socket));
            }
            Ok(_) => {}
            Err(error) => {
                warn(format_args!("cannot accept a connection: {error}"));
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
    Ok(())
}

impl Connection {
    async fn serve(self: Rc<Self>, mut socket: TcpStream) {
        let _ = socket.set_nodelay(true);
        // Closing sends one reset, where a goodbye to a host that is gone would be retransmitted for minutes.
        let _ = socket.set_zero_linger();
        let (reader, writer) = socket.split();
        tokio::select! {
            biased;
            () = self.cutoff.changes.until(|| self.number < self.cutoff.first_live.get()) => {}
            _ = self.read_frames(BufReader::with_capacity(2 * wire::MAX_DATA_BYTES, reader)) => {}
            _ = self.write_frames(writer) => {}
        }
        self.calls.take();
    }

    async fn write_frames(&self, mut writer: impl AsyncWrite + Unpin) -> io::Result<()> {
        loop {
            writer.write_all(&self.outbox.take().await).await?;
        }
    }

    async fn read_frames(self: &Rc<Self>, mut reader: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut greeting = [0; wire::GREETING.len()];
        reader.read_exact(&mut greeting).await?;
        // A newer host learns our version from the answer, and keeps to it.
        if greeting[..4] != wire::GREETING[..4] {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.outbox.greet();
        loop {
            let mut header = [0; wire::HEADER_BYTES];
            reader.read_exact(&mut header).await?;
            let header = Header::parse(header).ok_or(io::ErrorKind::InvalidData)?;
            let mut payload = vec![0; header.length];
            reader.read_exact(&mut payload).await?;
            if !self.handle(&header, &payload) {
                return Err(io::ErrorKind::InvalidData.into());
            }
        }
    }

    /// False if the frame breaks the protocol. Frames may still arrive for a call that has just finished.
    fn handle(self: &Rc<Self>, header: &Header, payload: &[u8]) -> bool {
        match header.kind {
            Kind::Open if self.calls.borrow().contains_key(&header.call) => return false,
            Kind::Open => self.open(header.call, payload),
            Kind::Cancel => drop(self.calls.borrow_mut().remove(&header.call)),
            kind => return self.calls.borrow().get(&header.call).is_none_or(|(call, _)| call.accept(kind, payload)),
        }
        true
    }

    fn open(self: &Rc<Self>, id: u32, payload: &[u8]) {
        let call = Rc::new(Call::new(id, self.outbox.clone()));
        let request = match request::parse(payload) {
            Ok(request) => request,
            Err(error) => return call.finish(Err(error)),
        };
        if self.calls.borrow().len() >= MAX_CALLS {
            return call.finish(Err(Code::Exhausted.error(format!("{MAX_CALLS} calls are already in progress"))));
        }
        if matches!(request, Request::Initialize(_)) {
            self.cutoff.first_live.set(self.number);
            self.cutoff.changes.announce();
        }
        let (connection, running) = (self.clone(), call.clone());
        let task = Owned::spawn(async move {
            running.finish(request.run(&connection.agent, &running).await);
            connection.calls.borrow_mut().remove(&id);
        });
        self.calls.borrow_mut().insert(id, (call, task));
    }
}
