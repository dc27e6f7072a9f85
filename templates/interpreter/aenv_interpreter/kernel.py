import asyncio
import contextlib
import os
import secrets
import signal
import tempfile
from collections.abc import Awaitable, Callable
from typing import Any

import zmq.asyncio
from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.channels import AsyncZMQSocketChannel
from jupyter_client.connect import KernelConnectionInfo, write_connection_file

from .errors import KernelEnded
from .languages import Language
from .launcher import Launcher
from .lines import JsonObject

# Code may catch one, and go on.
INTERRUPT_AGAIN_SECONDS = 5

DIED = "The kernel's process ended. The context's state is lost."
# The host reads a step's cause from these words.
OUT_OF_MEMORY = "The kernel's process ended, because the sandbox ran out of memory. The context's state is lost."

OnMessage = Callable[[JsonObject], None]


def kills_for_memory() -> str:
    with open("/proc/vmstat") as counters:
        return next((line for line in counters if line.startswith("oom_kill ")), "")


class Kernel:
    """One process that speaks Jupyter's protocol. It runs one piece of code at a time."""

    def __init__(self, language: Language, pid: int, connection: KernelConnectionInfo):
        self._language = language
        self._pid = pid
        # Its result is why the process ended.
        self._ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._listeners: dict[str, OnMessage] = {}
        self._readers: list[asyncio.Task[None]] = []

        self._kills = kills_for_memory()
        self._process = os.pidfd_open(pid)
        asyncio.get_running_loop().add_reader(self._process, self._died)
        sockets = zmq.asyncio.Context.instance()
        # At the default limit, a flood of output would drop messages, the one that ends a run among them.
        sockets.rcvhwm = 0
        self._client = AsyncKernelClient(context=sockets)
        self._client.load_connection_info(connection)
        self._client.start_channels(stdin=False, hb=False)

    @classmethod
    async def start(cls, launcher: Launcher, language: Language, cwd: str) -> "Kernel":
        failed = KernelEnded(f"The {language.name} kernel ended as it started in {cwd}.")
        with tempfile.TemporaryDirectory() as folder:
            key = secrets.token_hex().encode()
            file, connection = write_connection_file(f"{folder}/kernel.json", ip="127.0.0.1", key=key)
            try:
                kernel = cls(language, await launcher.launch(language, file, cwd), connection)
                await kernel._unless_ended(kernel._client.wait_for_ready())
            except (ProcessLookupError, KernelEnded) as error:
                raise failed from error
        channels = [kernel._client.iopub_channel, kernel._client.shell_channel, kernel._client.control_channel]
        kernel._readers = [asyncio.create_task(kernel._read(channel)) for channel in channels]
        return kernel

    @property
    def has_ended(self) -> bool:
        return self._ended.done()

    async def run_silently(self, code: str) -> None:
        """Leaves no trace in the history or the count of executions."""
        await self._execute(code, lambda _message: None, silent=True)

    async def run(self, code: str, on_message: OnMessage, abandoned: asyncio.Event) -> None:
        """Interrupts the code once `abandoned` is set, and returns only when the kernel is free again."""
        # Any earlier, an interrupt would be ignored, or would hit the kernel's own code.
        begun = asyncio.Event()
        self._kills = kills_for_memory()

        def listen(message: JsonObject) -> None:
            begun.set()
            on_message(message)

        interrupter = asyncio.create_task(self._interrupt_after(begun, abandoned))
        try:
            await self._execute(code, listen, silent=False)
        finally:
            interrupter.cancel()

    def end(self, reason: str) -> None:
        if self.has_ended:
            return
        self._ended.set_result(reason)
        self._signal(signal.SIGKILL)
        asyncio.get_running_loop().remove_reader(self._process)
        os.close(self._process)
        for reader in self._readers:
            reader.cancel()
        self._client.stop_channels()

    def _died(self) -> None:
        self.end(DIED if kills_for_memory() == self._kills else OUT_OF_MEMORY)

    async def _execute(self, code: str, on_message: OnMessage, *, silent: bool) -> None:
        if self.has_ended:
            raise KernelEnded(self._ended.result())
        idle = asyncio.Event()

        def listen(message: JsonObject) -> None:
            if message["msg_type"] != "status":
                on_message(message)
            elif message["content"]["execution_state"] == "idle":
                idle.set()

        options = {"silent": silent, "store_history": not silent, "allow_stdin": False, "stop_on_error": False}
        request = self._client.execute(code, **options)
        self._listeners[request] = listen
        try:
            await self._unless_ended(idle.wait())
        finally:
            del self._listeners[request]

    async def _read(self, channel: AsyncZMQSocketChannel) -> None:
        """Also reads what nobody waits for, such as the output of a thread that a run left behind."""
        while True:
            message = await channel.get_msg()
            if listener := self._listeners.get(message["parent_header"].get("msg_id")):
                listener(message)
            # A message that is already there comes without a pause, in which other tasks could run.
            await asyncio.sleep(0)

    async def _unless_ended(self, work: Awaitable[Any]) -> None:
        task = asyncio.ensure_future(work)
        await asyncio.wait([task, self._ended], return_when=asyncio.FIRST_COMPLETED)
        if self.has_ended:
            task.cancel()
            raise KernelEnded(self._ended.result())
        task.result()

    async def _interrupt_after(self, *events: asyncio.Event) -> None:
        for event in events:
            await event.wait()
        while not self.has_ended:
            if self._language.interrupts_by_message:
                self._client.control_channel.send(self._client.session.msg("interrupt_request", {}))
            else:
                self._signal(signal.SIGINT)
            await asyncio.sleep(INTERRUPT_AGAIN_SECONDS)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, number)
