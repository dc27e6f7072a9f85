// What holds for a disk whichever way it is exported.
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { existsSync } from 'node:fs';
import { type Check, DISK_BYTES, killServer, MIB, PAGE, read, run, until } from './rig.ts';

const same = (actual: Buffer, expected: Buffer): void => assert.ok(actual.equals(expected), 'the bytes differ');

export const INTEGRITY_CHECKS: Record<string, Check> = {
  async 'seals every write that has returned, flushed or not, and each zeroed range'(rig) {
    const { blocks } = await rig.daemon();
    const { path, file, seal } = await rig.disk(blocks);
    const first = randomBytes(DISK_BYTES);
    await file.write(first, 0, first.length, 0);
    const bottom = await seal();
    const second = Buffer.from(first)
      .fill(0, 1024, 301_056)
      .fill(0, MIB, 3 * MIB);
    await run('fallocate', ['--punch-hole', '--offset=1024', '--length=300032', path]);
    await run('fallocate', ['--zero-range', '--offset=1M', '--length=2M', path]);
    for (const offset of [511, 2 * MIB - 3, DISK_BYTES - 5]) {
      await file.write('patch', offset);
      second.write('patch', offset);
    }
    const top = await seal();
    await file.write('too late', 0);

    same(await read((await rig.disk(blocks, [bottom])).file, 0, DISK_BYTES), first);
    same(await read((await rig.disk(blocks, [bottom, top])).file, 0, DISK_BYTES + PAGE), second);
    await assert.rejects(file.write('x', DISK_BYTES), { code: 'ENOSPC' });
  },

  async 'fails no request and loses no write when the serving process is killed under writes and seals'(rig) {
    const [LANES, KILLS] = [2, 5];
    const { blocks } = await rig.daemon();
    const { name, path, file, seal } = await rig.disk(blocks);
    const model = Buffer.alloc(DISK_BYTES);
    const layers = [await seal()];
    let [writes, isRunning] = [0, true];

    async function write(lane: number): Promise<void> {
      const laneBytes = DISK_BYTES / LANES;
      for (let turn = 1; isRunning; turn++, writes++) {
        const length = turn % 16 === 0 ? MIB / 4 : 1 + ((turn * 7919) % (3 * PAGE));
        const offset = lane * laneBytes + ((turn * 104_729) % (laneBytes - length));
        const data = Buffer.alloc(length, `${lane}:${turn} `);
        assert.equal((await file.write(data, 0, length, offset)).bytesWritten, length);
        data.copy(model, offset);
        if (turn % 2 === 0) await file.datasync();
        const earlier = lane * laneBytes + ((turn * 15_485_863) % (laneBytes - PAGE));
        same(await read(file, earlier, PAGE), model.subarray(earlier, earlier + PAGE));
      }
    }
    async function sealAgainAndAgain(): Promise<void> {
      while (isRunning && layers.length < 3000) layers.push(await seal());
    }
    async function kill(): Promise<void> {
      for (let kills = 0; kills < KILLS; kills++) {
        const [enoughWrites, enoughLayers] = [writes + 10, Math.min(layers.length + 1, 3000)];
        await until('the disk has moved on', () => writes >= enoughWrites && layers.length >= enoughLayers);
        await killServer(blocks);
        // The second finds it taking over.
        if (kills % 2 === 1) await killServer(blocks);
      }
    }
    const lanes = Array.from({ length: LANES }, (_, lane) => write(lane));
    await Promise.all([...lanes, sealAgainAndAgain(), kill().finally(() => (isRunning = false))]);
    layers.push(await seal());

    assert.equal(await blocks.openDisk(name, { layers: [], bytes: DISK_BYTES }), path);
    same(await read(file, 0, DISK_BYTES), model);
    same(await read((await rig.disk(blocks, layers)).file, 0, DISK_BYTES), model);
  },

  async 'never shows what an earlier disk held, even while that is still open'(rig) {
    const { blocks } = await rig.daemon();
    const paths = new Set<string>();
    for (let round = 0; round < 7; round++) {
      const { name, path, file } = await rig.disk(blocks);
      same(await read(file, 0, 16 * PAGE), Buffer.alloc(16 * PAGE));
      await file.write(Buffer.alloc(16 * PAGE, 'secret'), 0, 16 * PAGE, 0);
      if (round % 2 === 0) await file.close();
      await blocks.closeDisk(name);
      paths.add(path);
    }

    assert.equal(paths.size, 7);
    assert.deepEqual([...paths].filter(existsSync), []);
  },

  async 'waits for a stalled store through a restart, serves other requests meanwhile, and gives up when closed'(rig) {
    const daemon = await rig.daemon();
    const { blocks } = daemon;
    const [source, data] = [await rig.disk(blocks), randomBytes(2 * MIB)];
    await source.file.write(data, 0, data.length, 0);
    const store = await rig.store(daemon, await source.seal());
    const [kept, closed] = [await rig.disk(blocks, [store.layer]), await rig.disk(blocks, [store.layer])];

    store.isStalled = true;
    const failure = assert.rejects(read(closed.file, MIB / 2, PAGE), { code: 'EIO' });
    await until('a read waits', () => store.refusals > 0);
    same(await read(closed.file, 3 * MIB, PAGE), Buffer.alloc(PAGE));
    await blocks.closeDisk(closed.name);
    await failure;
    const [waiting, refusals] = [read(kept.file, MIB, PAGE), store.refusals];
    await until('another read waits', () => store.refusals > refusals);
    await killServer(blocks);
    store.isStalled = false;

    same(await waiting, data.subarray(MIB, MIB + PAGE));
  },
};
