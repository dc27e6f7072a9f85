import asyncio
import contextlib
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from .errors import KernelEnded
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


class Kernel(ABC):
    """One process that runs one piece of code at a time, and reports in Jupyter's messages."""

    def __init__(self, pid: int):
        self._pid = pid
        # Its result is why the process ended.
        self._ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._listeners: dict[str, OnMessage] = {}

        self._kills = kills_for_memory()
        self._process = os.pidfd_open(pid)
        asyncio.get_running_loop().add_reader(self._process, self._died)

    @abstractmethod
    def _submit(self, code: str, *, silent: bool) -> str:
        """Returns the id by which the code's messages find their listener."""

    @abstractmethod
    def _interrupt(self) -> None: ...

    @abstractmethod
    def _disconnect(self) -> None: ...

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
        self._disconnect()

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

        request = self._submit(code, silent=silent)
        self._listeners[request] = listen
        try:
            await self._unless_ended(idle.wait())
        finally:
            del self._listeners[request]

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
            self._interrupt()
            await asyncio.sleep(INTERRUPT_AGAIN_SECONDS)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, number)
