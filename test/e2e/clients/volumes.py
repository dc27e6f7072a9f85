"""A volume's life through the Python SDK. Its argument is `Volume` or `AsyncVolume`."""

import asyncio
import io
import sys

import e2b
from either import done, equal, raised

Volume = getattr(e2b, sys.argv[1])


async def main():
    made = await done(Volume.create("python"))
    await raised(e2b.VolumeException, lambda: Volume.create("python"))
    assert "python" in [one.name for one in await done(Volume.list())]
    volume = await done(Volume.connect(made.volume_id))

    await done(volume.make_dir("/a b/ü", force=True))
    written = await done(volume.write_file("/a b/ü/c+d", io.BytesIO(b"x" * 300_000), uid=1000, gid=100, mode=0o640))
    equal(
        (written.path, written.size, written.uid, written.gid, written.mode), ("/a b/ü/c+d", 300_000, 1000, 100, 0o640)
    )
    equal(await done(volume.read_file("/a b/ü/c+d", format="bytes")), b"x" * 300_000)
    equal([entry.name for entry in await done(volume.list("/", depth=3))], ["a b", "ü", "c+d"])
    equal((await done(volume.update_metadata("/a b", mode=0o700))).mode, 0o700)
    refusal = await raised(e2b.VolumeException, lambda: volume.write_file("/a b/ü/c+d", b"y" * 30_000_000))
    assert "409" in str(refusal), refusal
    await done(volume.remove("/a b"))
    await raised(e2b.VolumePathNotFoundException, lambda: volume.read_file("/a b/ü/c+d"))

    equal([await done(Volume.destroy(made.volume_id)) for _ in range(2)], [True, False])
    await raised(e2b.VolumeNotFoundException, lambda: Volume.connect(made.volume_id))
    print("done")


asyncio.run(main())
