import asyncio
import secrets
import signal
import tempfile

import zmq.asyncio
from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.channels import AsyncZMQSocketChannel
from jupyter_client.connect import KernelConnectionInfo, write_connection_file

from .errors import KernelEnded
from .kernel import Kernel
from .languages import Language
from .launcher import Launcher


class JupyterKernel(Kernel):
    """A kernel that speaks Jupyter's protocol over ZeroMQ."""

    def __init__(self, language: Language, pid: int, connection: KernelConnectionInfo):
        super().__init__(pid)
        self._language = language
        self._readers: list[asyncio.Task[None]] = []
        sockets = zmq.asyncio.Context.instance()
        # At the default limit, a flood of output would drop messages, the one that ends a run among them.
        sockets.rcvhwm = 0
        self._client = AsyncKernelClient(context=sockets)
        self._client.load_connection_info(connection)
        self._client.start_channels(stdin=False, hb=False)

    @classmethod
    async def start(cls, launcher: Launcher, language: Language, cwd: str) -> "JupyterKernel":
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

    def _submit(self, code: str, *, silent: bool) -> str:
        options = {"silent": silent, "store_history": not silent, "allow_stdin": False, "stop_on_error": False}
        request: str = self._client.execute(code, **options)
        return request

    def _interrupt(self) -> None:
        if self._language.interrupts_by_message:
            self._client.control_channel.send(self._client.session.msg("interrupt_request", {}))
        else:
            self._signal(signal.SIGINT)

    def _disconnect(self) -> None:
        for reader in self._readers:
            reader.cancel()
        self._client.stop_channels()

    async def _read(self, channel: AsyncZMQSocketChannel) -> None:
        """Also reads what nobody waits for, such as the output of a thread that a run left behind."""
        while True:
            message = await channel.get_msg()
            if listener := self._listeners.get(message["parent_header"].get("msg_id")):
                listener(message)
            # A message that is already there comes without a pause, in which other tasks could run.
            await asyncio.sleep(0)
