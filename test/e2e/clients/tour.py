"""The tour of sdks.ts. Its argument is `Sandbox` or `AsyncSandbox`."""

import asyncio
import sys
from urllib.request import urlopen

import e2b
from either import done, equal, raised

FLAVOUR = sys.argv[1]
IS_ASYNC = FLAVOUR == "AsyncSandbox"
Sandbox = getattr(e2b, FLAVOUR)


async def use_commands(sandbox):
    command = "echo $A $B $USER $PWD; echo no >&2; exit 3"
    options = {"envs": {"B": "command"}, "user": "root", "cwd": "/tmp"}
    failure = await raised(e2b.CommandExitException, lambda: sandbox.commands.run(command, **options))
    equal((failure.stdout, failure.stderr, failure.exit_code), ("sandbox command root /tmp\n", "no\n", 3))

    screen = bytearray()
    at_start, at_wait = ({"on_data": screen.extend}, {}) if IS_ASYNC else ({}, {"on_pty": screen.extend})
    terminal = await done(sandbox.pty.create(e2b.PtySize(rows=17, cols=91), **at_start))
    await done(sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n"))
    await done(terminal.wait(**at_wait))
    assert b"17 91" in screen, screen


async def use_files(sandbox):
    files, seen = sandbox.files, []
    await done(files.make_dir("work"))
    watch = await done(files.watch_dir("work", **({"on_event": seen.append} if IS_ASYNC else {})))
    await done(files.write_files([{"path": "work/ü.txt", "data": "text"}, {"path": "work/bytes", "data": b"\0\xff"}]))
    while "ü.txt" not in [event.name for event in seen]:
        await asyncio.sleep(0.05)
        seen += [] if IS_ASYNC else watch.get_new_events()
    await done(watch.stop())
    await done(files.rename("work/ü.txt", "work/a.txt"))
    equal(await done(files.read("work/bytes", format="bytes")), b"\0\xff")
    await done(files.remove("work/bytes"))
    equal([(entry.name, entry.size, entry.owner) for entry in await done(files.list("work"))], [("a.txt", 4, "user")])
    await raised(e2b.FileNotFoundException, lambda: files.read("work/bytes"))
    equal(urlopen(sandbox.download_url("work/a.txt")).read(), b"text")


async def main():
    metadata = {"client": f"Python's {FLAVOUR}"}
    sandbox = await done(Sandbox.create(metadata=metadata, envs={"A": "sandbox"}))
    await use_commands(sandbox)
    await use_files(sandbox)

    await done(sandbox.set_timeout(3600))
    await done(sandbox.update_network({"deny_out": ["0.0.0.0/0"]}))
    info = await done(sandbox.get_info())
    equal(
        (info.name, info.state, info.metadata, info.network["deny_out"]), ("base", "running", metadata, ["0.0.0.0/0"])
    )
    assert (info.end_at - info.started_at).total_seconds() >= 3600, info

    pid = (await done(sandbox.commands.run("cat", background=True, stdin=True, timeout=0))).pid
    assert await done(sandbox.pause())
    listed = await done(Sandbox.list(e2b.SandboxQuery(metadata=metadata)).next_items())
    equal([(one.sandbox_id, one.state) for one in listed], [(sandbox.sandbox_id, "paused")])
    resumed = await done(Sandbox.connect(sandbox.sandbox_id))
    cat = await done(resumed.commands.connect(pid))
    await done(resumed.commands.send_stdin(pid, "still here"))
    await done(resumed.commands.close_stdin(pid))
    equal((await done(cat.wait())).stdout, "still here")

    snapshot_id = (await done(resumed.create_snapshot())).snapshot_id
    equal([one.snapshot_id for one in await done(resumed.list_snapshots().next_items())], [snapshot_id])
    [fork] = await done(resumed.fork())
    equal((await done(fork.commands.run("echo $A $(<work/a.txt)"))).stdout, "sandbox text\n")
    assert await done(fork.kill()) and await done(resumed.kill()) and await done(Sandbox.delete_snapshot(snapshot_id))

    equal([await done(sandbox.is_running()), await done(sandbox.kill())], [False, False])
    await raised(e2b.SandboxNotFoundException, lambda: Sandbox.connect(sandbox.sandbox_id))
    await raised(e2b.AuthenticationException, lambda: Sandbox.create(api_key="e2b_00"))
    print("done")


asyncio.run(main())
