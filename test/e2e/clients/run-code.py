"""Arguments: `Sandbox` or `AsyncSandbox`, and the id of a sandbox of the code interpreter."""

import asyncio
import base64
import sys

import e2b
import e2b_code_interpreter
from either import done, equal, raised

FLAVOUR, SANDBOX_ID = sys.argv[1:]
PLOT = (
    "import os, matplotlib.pyplot as plt; plt.plot([3, 4]); plt.axis('off'); plt.show(); print(os.getenv('B')); 1 / 0"
)


async def main():
    sandbox = await done(getattr(e2b_code_interpreter, FLAVOUR).connect(SANDBOX_ID, request_timeout=240))
    await raised(e2b.TimeoutException, lambda: sandbox.run_code("import time; time.sleep(9999)", timeout=0.5))

    streamed = []
    execution = await done(sandbox.run_code(PLOT, envs={"B": FLAVOUR}, on_stdout=streamed.append))
    equal(("".join(output.line for output in streamed), execution.error.name), (f"{FLAVOUR}\n", "ZeroDivisionError"))
    [plot] = execution.results
    equal(base64.b64decode(plot.png)[:4], b"\x89PNG")
    equal((plot.chart.type, plot.chart.elements[0].points), ("line", [(0, 3), (1, 4)]))

    [default, *_] = await done(sandbox.list_code_contexts())
    equal((await done(sandbox.run_code("plt.__name__", context=default))).text, "matplotlib.pyplot")
    equal((await done(sandbox.run_code("await Promise.resolve(6 * 7)", language="js"))).text, "42")
    print("done")


asyncio.run(main())
