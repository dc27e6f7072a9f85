import asyncio
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from .errors import KernelEnded, Refusal
from .jupyter_kernel import JupyterKernel
from .kernel import Kernel
from .languages import ALIASES, EXTENSION, Changes, Language
from .launcher import Launcher
from .lines import JsonObject, line_of, output_line
from .node_kernel import NodeKernel

DEFAULT_LANGUAGE = "python"
DEFAULT_CWD = "/home/user"

REMOVED = "The context was removed."


@dataclass(frozen=True)
class Run:
    code: str
    sandbox_variables: dict[str, str]
    own_variables: dict[str, str]
    emit: Callable[[JsonObject], None]
    # Set when the client has gone.
    abandoned: asyncio.Event


class Context:
    """A kernel that starts when it is needed, and the runs that take turns on it."""

    _kernel: Kernel | None
    _from_template: bool
    _given: dict[str, str]
    _overridden: list[str]

    def __init__(self, launcher: Launcher, language: Language, cwd: str):
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        self._launcher = launcher
        self._turn = asyncio.Lock()
        self._removed = False
        self._forget_kernel()

    def describe(self) -> JsonObject:
        return {"id": self.id, "language": self.language.name, "cwd": self.cwd}

    async def start(self) -> None:
        async with self._turn:
            await self._running_kernel()

    async def warm_up(self) -> None:
        kernel = await self._running_kernel()
        await kernel.run_silently(f"{EXTENSION}.warm_up()")
        await kernel.run_silently("raise RuntimeError('The first traceback loads much code.')")
        self._from_template = True

    async def restart(self) -> None:
        self._end_kernel("The context was restarted.")
        await self.start()

    def remove(self) -> None:
        self._removed = True
        self._end_kernel(REMOVED)

    async def execute(self, run: Run) -> None:
        def on_message(message: JsonObject) -> None:
            if line := line_of(message):
                run.emit(line)

        async with self._turn:
            if run.abandoned.is_set():
                return
            if self._kernel and self._kernel.has_ended:
                run.emit(output_line("stderr", "The kernel had ended, so this code runs in a new one.\n"))
            try:
                kernel = await self._running_kernel()
                await self._prepare(kernel, run)
                if not run.abandoned.is_set():
                    await kernel.run(run.code, on_message, run.abandoned)
            except KernelEnded as error:
                self._forget_kernel()
                run.emit({"type": "error", "name": "KernelEnded", "value": str(error), "traceback": ""})

    async def _running_kernel(self) -> Kernel:
        if not self._removed and (self._kernel is None or self._kernel.has_ended):
            self._forget_kernel()
            if self.language.speaks_jupyter:
                self._kernel = await JupyterKernel.start(self._launcher, self.language, self.cwd)
            else:
                self._kernel = await NodeKernel.start(self.language, self.cwd)
        if self._removed or self._kernel is None:
            self._end_kernel(REMOVED)
            raise KernelEnded(REMOVED)
        return self._kernel

    async def _prepare(self, kernel: Kernel, run: Run) -> None:
        if self._from_template:
            self._from_template = False
            await kernel.run_silently(f"{EXTENSION}.reseed()")
        changes = self._variable_changes(run)
        self._given, self._overridden = run.sandbox_variables, list(run.own_variables)
        if changes and self.language.set_variables:
            await kernel.run_silently(self.language.set_variables(changes))

    def _variable_changes(self, run: Run) -> Changes:
        """Only what differs from the last run, so that a variable which the code has set stays as it is."""
        usual = {**os.environ, **run.sandbox_variables}
        new = [name for name, value in run.sandbox_variables.items() if self._given.get(name) != value]
        return {name: usual.get(name) for name in [*self._overridden, *new]} | run.own_variables

    def _end_kernel(self, reason: str) -> None:
        if self._kernel:
            self._kernel.end(reason)
        self._forget_kernel()

    def _forget_kernel(self) -> None:
        self._kernel = None
        self._from_template = False
        self._given = {}
        self._overridden = []


class Contexts:
    """All contexts, oldest first. Each language has a default one."""

    def __init__(self, launcher: Launcher, languages: dict[str, Language]):
        self._launcher = launcher
        self._languages = languages
        self._by_id: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}
        for name in languages:
            self.default_for(name)

    def all(self) -> list[Context]:
        return list(self._by_id.values())

    def find(self, context_id: str) -> Context:
        if context_id not in self._by_id:
            raise Refusal(404, f"The context {context_id} was not found.")
        return self._by_id[context_id]

    def default_for(self, name: str | None) -> Context:
        language = self._language(name)
        context = self._defaults.get(language.name)
        if context is None or context.id not in self._by_id:
            context = self._defaults[language.name] = Context(self._launcher, language, DEFAULT_CWD)
            self._by_id[context.id] = context
        return context

    async def create(self, name: str | None, cwd: str | None) -> Context:
        cwd = os.path.join(DEFAULT_CWD, cwd) if cwd else DEFAULT_CWD
        if not os.path.isdir(cwd):
            raise Refusal(400, f"cwd: {cwd} is not a folder.")
        context = Context(self._launcher, self._language(name), cwd)
        await context.start()
        self._by_id[context.id] = context
        return context

    def remove(self, context_id: str) -> None:
        self.find(context_id).remove()
        del self._by_id[context_id]

    def _language(self, name: str | None) -> Language:
        wanted = (name or DEFAULT_LANGUAGE).strip().lower()
        if language := self._languages.get(ALIASES.get(wanted, wanted)):
            return language
        raise Refusal(400, f"The language {name} is not supported; this template has {', '.join(self._languages)}.")
