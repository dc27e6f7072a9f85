import { createHash } from 'node:crypto';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { defaultPayloadConverter } from '@temporalio/common';
import { Sandbox, Template } from 'e2b';
import { expect } from 'vitest';
import { busyboxLayer, debianLayer, DOCKER_PATH } from '../../support/image-systems.ts';
import { file, image, layer } from '../../support/images.ts';
import { startRegistry } from '../../support/registry.ts';
import { eventually, TestServer } from '../../support/server.ts';
import { textOf } from '../../support/traces.ts';

export const SMALL = { cpuCount: 1, memoryMB: 256 };

/** A server whose Docker Hub is a registry with `debian:12` and `busybox:1`. */
export class World {
  folder = mkdtempSync(join(tmpdir(), 'aenv-context-'));

  async start() {
    [this.registry, this.debian, this.busybox] = await Promise.all([startRegistry(), debianLayer(), busyboxLayer()]);
    const tool = layer([file('opt/x/bin/tool', '#!/bin/sh\necho tool\n', { mode: 0o755 })]);
    const Env = [DOCKER_PATH.replace('=', '=/opt/x/bin:'), 'A=image', 'B=image', 'C=image'];
    await this.registry.push('library/debian:12', image([this.debian, tool], { Env }));
    await this.registry.push('library/busybox:1', image([this.busybox]));
    this.server = await TestServer.withBase({ AENV_REGISTRY_MIRROR: this.registry.host });
  }

  async stop() {
    await Promise.all([this.server?.destroy(), this.registry?.stop()]);
    rmSync(this.folder, { recursive: true });
  }

  api(...call) {
    return this.server.api(...call);
  }

  /** `Template.build`, with its log. */
  async build(template, name, options = {}) {
    const log = [];
    const onBuildLogs = ({ message }) => log.push(message);
    return { ...(await Template.build(template, name, { ...SMALL, ...options, onBuildLogs })), log };
  }

  /** Uploads as a client does, and returns the files hash. */
  async upload(bytes) {
    const hash = createHash('sha256').update(bytes).digest('hex');
    const { url } = (await this.api('GET', `/templates/any/files/${hash}`)).body;
    expect((await fetch(url, { method: 'PUT', body: bytes })).status).toBe(200);
    return hash;
  }

  /** Starts a build over plain HTTP, as the CLI does. */
  async submit(name, body, size = {}) {
    const { templateID, buildID } = (await this.api('POST', '/v3/templates', { name, ...SMALL, ...size })).body;
    const started = await this.api('POST', `/v2/templates/${templateID}/builds/${buildID}`, body);
    const status = async () =>
      (await this.api('GET', `/templates/${templateID}/builds/${buildID}/status?limit=1000`)).body;
    const ended = async () => {
      await eventually(async () => (await status()).status !== 'building', 100_000);
      return status();
    };
    const logged = (text) =>
      eventually(async () => (await status()).logEntries.some(({ message }) => message === text));
    return { templateID, buildID, started, status, ended, logged };
  }

  async cold(body) {
    const answer = await this.api('POST', '/sandboxes-cold', { ...SMALL, ...body });
    expect(answer).toMatchObject({ status: 201 });
    return Sandbox.connect(answer.body.sandboxID);
  }

  /** The summaries of a build's activities, and the text of all that its history holds. */
  async history(buildId) {
    const handle = this.server.temporal.workflow.getHandle(`build/${buildId}`);
    await handle.result().catch(() => undefined);
    const { events } = await handle.fetchHistory();
    const summaries = events
      .filter((event) => event.activityTaskScheduledEventAttributes)
      .map((event) => defaultPayloadConverter.fromPayload(event.userMetadata.summary));
    return { summaries, boots: summaries.filter((text) => text.startsWith('Boot')).length, text: textOf(events) };
  }
}
