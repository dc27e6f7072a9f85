import asyncio
import codecs
import contextlib
import fcntl
import json
import os
import signal
import uuid
from asyncio.subprocess import DEVNULL

from .errors import KernelEnded
from .kernel import Kernel
from .languages import Language
from .lines import JsonObject


def read_waiting(pipe: int) -> bytes | None:
    """All that the pipe holds now, or None at its end."""
    try:
        return os.read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)) or None
    except BlockingIOError:
        return b""


class NodeKernel(Kernel):
    """Runs node/kernel.mjs. Node has no ZeroMQ, so requests and replies are lines of JSON in pipes."""

    def __init__(self, pid: int, requests: asyncio.WriteTransport, replies: int, streams: dict[int, str]):
        super().__init__(pid)
        self._requests = requests
        self._replies = replies
        self._partial_reply = bytearray()
        self._streams = streams
        self._decoders = {pipe: codecs.getincrementaldecoder("utf-8")("replace") for pipe in streams}
        self._run = ""
        self._count = 0
        self._loop = asyncio.get_running_loop()
        for pipe in [replies, *streams]:
            os.set_blocking(pipe, False)
            self._loop.add_reader(pipe, self._read_replies if pipe == replies else self._read_output)

    @classmethod
    async def start(cls, language: Language, cwd: str) -> "NodeKernel":
        (its_requests, requests), (replies, its_replies) = os.pipe(), os.pipe()
        (stdout, its_stdout), (stderr, its_stderr) = os.pipe(), os.pipe()
        pipe = os.fdopen(requests, "wb")
        transport, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, pipe)
        try:
            process = await asyncio.create_subprocess_exec(
                *[*language.argv, str(its_requests), str(its_replies)],
                stdin=DEVNULL,
                stdout=its_stdout,
                stderr=its_stderr,
                pass_fds=[its_requests, its_replies],
                cwd=cwd,
                env={**os.environ, "PWD": cwd},
                start_new_session=True,
            )
            kernel = cls(process.pid, transport, replies, {stdout: "stdout", stderr: "stderr"})
        except OSError as error:
            transport.close()
            for ours in (replies, stdout, stderr):
                os.close(ours)
            raise KernelEnded(f"The {language.name} kernel could not be started in {cwd}: {error}") from error
        finally:
            for its in (its_requests, its_replies, its_stdout, its_stderr):
                os.close(its)
        # Until it has answered, an interrupt would end it.
        await kernel.run_silently("")
        return kernel

    def _submit(self, code: str, *, silent: bool) -> str:
        self._run = uuid.uuid4().hex
        self._send({"id": self._run, "code": code})
        if not silent:
            self._count += 1
            # Not from the kernel, which a callback of an earlier run may keep busy until it is interrupted.
            self._loop.call_soon(self._deliver, self._run, "execute_input", {"execution_count": self._count})
        return self._run

    def _interrupt(self) -> None:
        self._send({"id": self._run})
        self._signal(signal.SIGINT)

    def _disconnect(self) -> None:
        # The last words of a process that has exited.
        self._read_output()
        self._requests.close()
        for pipe in [self._replies, *self._streams]:
            self._loop.remove_reader(pipe)
            os.close(pipe)

    def _send(self, request: JsonObject) -> None:
        self._requests.write(f"{json.dumps(request)}\n".encode())

    def _deliver(self, run: str, kind: str, content: JsonObject) -> None:
        if listener := self._listeners.get(run):
            listener({"msg_type": kind, "content": content})

    def _read(self, pipe: int) -> bytes:
        data = read_waiting(pipe)
        if data is None:
            self._loop.remove_reader(pipe)
        return data or b""

    def _read_output(self) -> None:
        for pipe, name in self._streams.items():
            if text := self._decoders[pipe].decode(self._read(pipe)):
                self._deliver(self._run, "stream", {"name": name, "text": text})

    def _read_replies(self) -> None:
        data = self._read(self._replies)
        self._partial_reply += data
        if b"\n" not in data:
            return
        # What the code printed before a reply must reach the client before it.
        self._read_output()
        *lines, self._partial_reply = self._partial_reply.split(b"\n")
        for line in lines:
            # An interrupt may have cut it short.
            with contextlib.suppress(ValueError):
                reply = json.loads(line)
                self._deliver(reply["id"], reply["msg_type"], reply["content"])
