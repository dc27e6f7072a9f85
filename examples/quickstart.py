# pip install e2b
# eval "$(node bin/aenv.js env)" && python examples/quickstart.py
import os
import sys

from e2b import Sandbox

# Without it, the SDK would call E2B's own service.
if not os.environ.get("E2B_API_URL"):
    sys.exit('First run: eval "$(node bin/aenv.js env)"')

sandbox = Sandbox.create()
sandbox.files.write("a.txt", "hello")
pid = sandbox.commands.run("sleep 600", background=True, timeout=0).pid

sandbox.pause()  # Its machine is gone: no CPU, no memory.
sandbox.connect()
print(sandbox.commands.run(f"kill -0 {pid} && echo the process still runs").stdout.strip())

# Each fork has the file and the process, and goes its own way.
for number, fork in enumerate(sandbox.fork(count=2)):
    if isinstance(fork, Exception):
        raise fork
    print(fork.commands.run(f"echo ' from fork {number}' >> a.txt; cat a.txt").stdout.strip())
    fork.kill()

# A snapshot outlives its sandbox, and starts any number of others.
snapshot_id = sandbox.create_snapshot().snapshot_id
sandbox.kill()
copy = Sandbox.create(snapshot_id)
print(copy.files.read("a.txt"), "from the snapshot")
copy.kill()
Sandbox.delete_snapshot(snapshot_id)
