"""As by-domain.ts. Its first argument is `Sandbox` or `AsyncSandbox`."""

import asyncio
import importlib
import os
import sys
from urllib.request import urlopen

import e2b
from either import done, equal, raised

FLAVOUR, ACTION, *ARGS = sys.argv[1:]
Sandbox = getattr(e2b, FLAVOUR)
Template = getattr(e2b, FLAVOUR.replace("Sandbox", "Template"))

assert "E2B_API_URL" not in os.environ and "E2B_SANDBOX_URL" not in os.environ


async def create():
    sandbox = await done(Sandbox.create(timeout=900))
    await done(sandbox.files.write("mine", sandbox.sandbox_id))
    return sandbox.sandbox_id


async def share(own, other):
    equal([one.sandbox_id for one in await done(Sandbox.list().next_items())], [own])
    await raised(e2b.SandboxNotFoundException, lambda: Sandbox.connect(other))
    equal(await done(Sandbox.kill(other)), False)
    sandbox = await done(Sandbox.connect(own))
    equal((await done(sandbox.commands.run("cat /home/user/mine"))).stdout, own)
    return "done"


async def build(name):
    template = (
        Template(file_context_path=os.getcwd())
        .from_image("busybox:1")
        .copy("index.html", "/site/")
        .set_start_cmd("httpd -f -p 8080 -h /site", e2b.wait_for_port(8080))
    )
    await done(Template.build(template, name, cpu_count=1, memory_mb=256))
    sandbox = await done(Sandbox.create(name))
    page = urlopen(f"https://{sandbox.get_host(8080)}").read().decode()
    await done(sandbox.kill())
    return page


async def run(sandbox_id):
    interpreter = getattr(importlib.import_module("e2b_code_interpreter"), FLAVOUR)
    sandbox = await done(interpreter.connect(sandbox_id, request_timeout=240))
    return (await done(sandbox.run_code("6 * 7"))).text


print(asyncio.run({"create": create, "share": share, "build": build, "run": run}[ACTION](*ARGS)))
