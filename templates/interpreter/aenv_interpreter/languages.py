"""What differs from one kernel to another."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager

# A value of None removes the variable.
Changes = dict[str, str | None]

# In an IPython kernel, without a name left in the user's namespace.
EXTENSION = "__import__('aenv_interpreter.extension').extension"

ALIASES = {"py": "python", "python3": "python", "js": "javascript", "ts": "typescript", "sh": "bash"}

# Not a program: the fork server has it loaded already.
IPYKERNEL = ["ipykernel", "-f", "{connection_file}"]
IPYTHON_OPTIONS = [
    "--IPKernelApp.extensions=aenv_interpreter.extension",
    "--HistoryManager.enabled=False",
    "--InteractiveShell.colors=nocolor",
    "--InteractiveShell.display_page=True",
]

NODE_KERNEL = Path(__file__).with_name("node") / "kernel.mjs"
NODE = [
    "node",
    # Ending a loop in a callback leaves Node's own bookkeeping unbalanced, for which it would exit.
    "--no-force-async-hooks-checks",
    # With this, `require` and `import()` resolve from the context's folder.
    "--eval",
    f"import('{NODE_KERNEL}').then(({{ serve }}) => serve((name, options) => import(name, options)))",
]


@dataclass(frozen=True)
class Language:
    name: str
    # With `{connection_file}` to fill in.
    argv: list[str]
    # Gives the code that changes the kernel's environment.
    set_variables: Callable[[Changes], str] | None = None
    interrupts_by_message: bool = False
    speaks_jupyter: bool = True


def python_variables(changes: Changes) -> str:
    return f"{EXTENSION}.set_variables({changes!a})"


def javascript_variables(changes: Changes) -> str:
    return f"__aenv.setVariables({json.dumps(list(changes.items()))})"


def bash_variables(changes: Changes) -> str:
    def assignment(name: str, value: str | None) -> str:
        if value is None:
            return f"unset {name}"
        # The shell reads from a terminal, where a tab or a `!` would be acted on.
        escaped = re.sub(rb"[^\w /.:-]", lambda byte: b"\\x%02x" % ord(byte[0]), value.encode(errors="replace"))
        return f"export {name}=$'{escaped.decode()}'"

    known = {name: value for name, value in changes.items() if name.isascii() and name.isidentifier()}
    return "; ".join([*(assignment(*change) for change in known.items()), ":"])


def installed_languages() -> dict[str, Language]:
    """The built-in ones, and any other that has a Jupyter kernel in this image."""
    built_in = [
        Language("python", [*IPYKERNEL, *IPYTHON_OPTIONS], python_variables),
        Language("javascript", NODE, javascript_variables, speaks_jupyter=False),
        Language("bash", [*IPYKERNEL, "--IPKernelApp.kernel_class=bash_kernel.kernel.BashKernel"], bash_variables),
    ]
    languages = {language.name: language for language in built_in}
    for found in KernelSpecManager().get_all_specs().values():
        spec = found["spec"]
        name = spec["language"].lower()
        argv = [word.replace("{resource_dir}", found["resource_dir"]) for word in spec["argv"]]
        variables = [f"{key}={os.path.expandvars(value)}" for key, value in spec["env"].items()]
        by_message = spec["interrupt_mode"] == "message"
        languages.setdefault(name, Language(name, ["env", *variables, *argv], interrupts_by_message=by_message))
    return languages
