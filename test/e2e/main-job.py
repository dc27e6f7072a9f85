"""The main job with the Python SDK. The test that runs it points the SDK at its own server."""

import os

from e2b import Sandbox

assert os.environ["E2B_API_URL"].startswith("http://127.0.0.1:")

FETCH = "curl -s --retry 60 --retry-delay 1 --retry-connrefused localhost:8080/a.txt"


def server_pids(sandbox):
    return [process.pid for process in sandbox.commands.list()]


sbx = Sandbox.create()
sbx.files.write("a.txt", "hello")
server = sbx.commands.run("python3 -m http.server 8080", background=True)
assert sbx.pause()
assert not sbx.is_running()
sbx.connect()
assert server_pids(sbx) == [server.pid]
assert sbx.commands.run(FETCH).stdout == "hello"

forks = sbx.fork(count=4)
assert len(forks) == 4
for number, fork in enumerate(forks):
    assert server_pids(fork) == [server.pid]
    assert fork.files.read("a.txt") == "hello"
    fork.files.write("a.txt", f"fork {number}")
for number, fork in enumerate(forks):
    assert fork.commands.run(FETCH).stdout == f"fork {number}"
    assert fork.kill()

snap = sbx.create_snapshot()
assert [info.sandbox_id for info in Sandbox.list().next_items()].count(sbx.sandbox_id) == 1
assert sbx.get_info().state == "running"
assert sbx.kill()

clone = Sandbox.create(snap.snapshot_id)
assert clone.commands.run(FETCH).stdout == "hello"
assert clone.kill()
assert Sandbox.delete_snapshot(snap.snapshot_id)
print("done")
