"""Lets one script drive both the sync and the async form of E2B's Python SDKs."""

import inspect
import os
import re

# The SDK would otherwise call its public default.
if "E2B_API_URL" in os.environ:
    assert os.environ["E2B_API_URL"].startswith("http://127.0.0.1:")
else:
    assert re.search(r"\.(test|localhost)(:\d+)?$", os.environ["E2B_DOMAIN"])


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def raised(kind, call):
    try:
        await done(call())
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def equal(actual, expected):
    assert actual == expected, f"{actual!r} is not {expected!r}"
