//! What the host may ask for. Unknown operations and options are refused, so that a newer host is never misread.

use serde::Deserialize;

use crate::call::{Call, Reply};
use crate::error::{Code, Result};
use crate::{Agent, drives, files, free_space, init, metrics, port, process, system, users, volumes, watch};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    Initialize(system::Initialize),
    SetClock(system::SetClock),
    Freeze(Nothing),
    Thaw(Nothing),
    Sync(system::SyncDisk),
    FreeSpace(free_space::Report),
    MountDrive(drives::MountDrive),
    OpenScratch(Nothing),
    CloseScratch(Nothing),
    Metrics(Nothing),
    ConnectPort(port::Connect),
    LookUpUser(users::LookUp),
    StartInit(init::StartInit),

    PrepareVolumes(Nothing),
    MountVolume(volumes::Mount),
    UnmountVolumes(volumes::Paths),
    FlushVolumes(volumes::Paths),

    Start(process::Start),
    Attach(process::Target),
    AwaitExit(process::AwaitExit),
    ListProcesses(Nothing),
    Input(process::Target),
    CloseInput(process::Target),
    Signal(process::SendSignal),
    Resize(process::Resize),

    Stat(files::Place),
    List(files::List),
    MakeDirectory(files::Place),
    Move(files::Move),
    Remove(files::Place),
    Read(files::Read),
    Write(files::Write),
    Pack(files::Pack),
    Unpack(files::Unpack),

    Watch(watch::Watch),
    CreateWatcher(watch::Watch),
    PollWatcher(watch::WatcherId),
    RemoveWatcher(watch::WatcherId),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

pub fn parse(json: &[u8]) -> Result<Request> {
    serde_json::from_slice(json).map_err(|error| {
        let message = error.to_string();
        let code = if message.starts_with("unknown ") { Code::Unsupported } else { Code::Invalid };
        code.error(format!("the guest agent cannot follow this request: {message}"))
    })
}

impl Request {
    pub async fn run(self, agent: &Agent, call: &Call) -> Result<Reply> {
        let Agent { system, processes, watchers } = agent;
        if !matches!(self, Self::Initialize(_) | Self::SetClock(_) | Self::Thaw(_) | Self::Metrics(_)) {
            system.identity_written().await;
        }
        match self {
            Self::Initialize(request) => system.initialize(request).await,
            Self::SetClock(request) => request.run(),
            Self::Freeze(_) => system.set_frozen(true).await,
            Self::Thaw(_) => system.set_frozen(false).await,
            Self::Sync(request) => request.run().await,
            Self::FreeSpace(request) => request.run().await,
            Self::MountDrive(request) => request.run().await,
            Self::OpenScratch(_) => process::scratch::open().await,
            Self::CloseScratch(_) => process::scratch::close().await,
            Self::Metrics(_) => metrics::sample(processes.running_count()),
            Self::ConnectPort(request) => request.run(call).await,
            Self::LookUpUser(request) => request.run().await,
            Self::StartInit(request) => request.run(),

            Self::PrepareVolumes(_) => volumes::prepare().await,
            Self::MountVolume(request) => request.run().await,
            Self::UnmountVolumes(paths) => paths.unmount().await,
            Self::FlushVolumes(paths) => paths.flush().await,

            Self::Start(request) => processes.run(request, call).await,
            Self::Attach(target) => processes.attach(target, call).await,
            Self::AwaitExit(request) => processes.await_exit(request, call).await,
            Self::ListProcesses(_) => processes.list(call).await,
            Self::Input(target) => processes.running(&target.process)?.copy_input(call).await,
            Self::CloseInput(target) => processes.running(&target.process)?.close_input().await,
            Self::Signal(request) => processes.running(&request.process)?.signal(request.signal, request.scope).await,
            Self::Resize(request) => processes.running(&request.process)?.resize(request.size),

            Self::Stat(place) => files::stat(place).await,
            Self::List(request) => request.run(call).await,
            Self::MakeDirectory(place) => files::make_directory(place).await,
            Self::Move(request) => request.run().await,
            Self::Remove(place) => files::remove(place).await,
            Self::Read(request) => request.run(call).await,
            Self::Write(request) => request.run(call).await,
            Self::Pack(request) => request.run(call).await,
            Self::Unpack(request) => request.run(call).await,

            Self::Watch(request) => request.stream(call).await,
            Self::CreateWatcher(request) => watchers.create(request).await,
            Self::PollWatcher(watcher) => watchers.poll(watcher, call).await,
            Self::RemoveWatcher(watcher) => watchers.remove(watcher),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(json: &str) -> Option<Code> {
        parse(json.as_bytes()).err().map(|error| error.code)
    }

    #[test]
    fn what_a_newer_host_adds_is_refused_as_unsupported() {
        assert_eq!(refusal(r#"{"metrics":{}}"#), None);
        assert_eq!(refusal(r#"{"teleport":{}}"#), Some(Code::Unsupported));
        assert_eq!(refusal(r#"{"stat":{"path":"/","user":"0","shiny":true}}"#), Some(Code::Unsupported));
        assert_eq!(refusal(r#"{"stat":{"path":7}}"#), Some(Code::Invalid));
    }
}
