import { randomBytes, randomUUID } from 'node:crypto';
import { join } from 'node:path';
import { WorkflowFailedError } from '@temporalio/client';
import { ApplicationFailure } from '@temporalio/common';
import { expect, test } from 'vitest';
import { pullAll, sealList } from '../../api/templates/importer.ts';
import { readImageList } from '../../cli/client/image-list.ts';
import { nothingImported } from '../../domain/builds/import.ts';
import { AenvError } from '../../domain/errors.ts';
import { ClusterSecret } from '../../domain/secrets.ts';
import { catalogServices } from '../support/one-team.ts';
import { folderWith } from '../support/setup.ts';
import { times } from '../support/size.ts';

const read = async (text) => readImageList(join(await folderWith({ list: text }), 'list'));

test('a list reads the same as people save it, and a wrong one names its line', async () => {
  const images = ['docker.io/library/ubuntu:latest', 'ghcr.io/a/b:V1'];
  expect(await read('\uFEFF# tasks\r\n ubuntu\t\r\n\r\nghcr.io/a/b:V1 # new\r\nubuntu:latest')).toEqual(images);
  await expect(read('ubuntu\na:1, b:2')).rejects.toThrow(/list:2: "a:1, b:2" is not an image name/);
  await expect(read('# none\n')).rejects.toThrow('names no image');
  await expect(read(times(10_001, (at) => `a:${at}`).join('\n'))).rejects.toThrow('10001 images');
});

test('10,000 images with digests fit a payload, go a few at a time, and outlast a full fleet and failures', async () => {
  const secret = new ClusterSecret('s'.repeat(32));
  const images = times(
    10_000,
    (at) => `registry.test/team/task-${at < 101 ? 'many' : at}@sha256:${randomBytes(32).toString('hex')}`,
  );
  const sealedList = sealList(secret, { images, logins: {} });
  expect(sealedList.length).toBeLessThan(2 ** 20);

  const failing = new Set(images.slice(8_000));
  const records = new Map();
  const load = { now: 0, most: 0, isFull: true };
  const builds = {
    records: { get: async (id) => records.get(id), claim: async (_tag, id) => id },
    async request(request) {
      const record = { id: randomUUID(), ...request };
      records.set(record.id, record);
      return record;
    },
    async start() {
      if (load.isFull) throw new AenvError('exhausted', 'No host has room.');
      load.most = Math.max(load.most, ++load.now);
    },
    async finished(id) {
      load.now--;
      const cause = ApplicationFailure.nonRetryable('The registry is busy.', 'exhausted');
      if (failing.has(records.get(id).source)) throw new WorkflowFailedError('failed', cause, undefined);
    },
  };
  const services = { ...catalogServices({ find: async () => undefined }), builds, secret };
  const progress = nothingImported(images.length);
  const input = { sealedList, size: { cpuCount: 1, memoryMiB: 256 }, concurrency: 7 };
  const importing = pullAll(services, input, progress, new AbortController().signal);
  await expect.poll(() => progress.waitingFor).toBe('No host has room.');
  load.isFull = false;
  await importing;
  expect(progress).toMatchObject({ pulled: 8_000, failed: 2_000, waitingFor: undefined });
  expect(progress.failures).toHaveLength(1_000);
  expect(progress.failures[0].message).toBe('The registry is busy.');
  expect(new Set([...records.values()].map(({ name }) => name)).size).toBe(10_000);
  expect(load.most).toBeLessThanOrEqual(7);
});
