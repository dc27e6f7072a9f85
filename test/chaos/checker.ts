// Compares the fleet with the model.
import { setTimeout as sleep } from 'node:timers/promises';
import { Sandbox } from 'e2b';
import { DISK, MEMORY, textOf } from './contents.ts';
import { Violation } from './model.ts';
import { HOUR_MS } from './rig.ts';

/** No fault lasts half as long. */
const TIMEOUT_MS = 180_000;
const RETRY_MS = 500;

export class Checker {
  constructor(rig, model, random) {
    Object.assign(this, { rig, model, random });
  }

  /**
   * Tries `work` until it gives something truthy. Any failure but a violation counts as a no. With `afterFaults` the
   * time counts from the last fault, for what each of them may send back to an earlier step.
   */
  async until(what, work, { afterFaults = this.rig.isSweeping } = {}) {
    const begunAt = Date.now();
    const deadline = () => Math.max(begunAt, afterFaults ? this.rig.mendedAt : 0) + TIMEOUT_MS;
    for (let last = 'no'; ; await sleep(RETRY_MS)) {
      this.rig.stopped.signal.throwIfAborted();
      try {
        const result = await work();
        if (result) return result;
      } catch (error) {
        if (error instanceof Violation) throw error;
        last = error.message;
      }
      if (Date.now() > deadline()) throw new Violation(`${what} never happened: ${last}`);
    }
  }

  /** Makes a call, and gives `{ value }`, or `{ error }` with `isFinal` if that says that the call had no effect. */
  async attempt(what, call, { mayFail = false } = {}) {
    const begunAt = Date.now();
    try {
      const value = await call(this.rig.sdkOptions(this.random));
      this.rig.note(`${what}: done`);
      return { value };
    } catch (error) {
      this.rig.note(`${what}: ${error.message}`);
      this.rig.count('failures', what.split(' ')[0]);
      const isFinal = /^500\b/.test(error.message) && !error.message.includes('step was interrupted');
      if (isFinal && !mayFail && !this.model.harmedSince(begunAt)) {
        throw new Violation(`${what} failed, and no fault explains that: ${error.message}`);
      }
      return { error, isFinal };
    }
  }

  /** Ends with the sandbox running and checked, or with an end that the model explains. Says which. */
  async settle(sandbox) {
    await this.until(`An answer from ${sandbox.id}`, async () => {
      try {
        if (sandbox.state !== 'running') await this.#connect(sandbox);
        await this.#checkFiles(sandbox);
        return true;
      } catch (error) {
        if (error instanceof Violation || !(await this.hasEnded(sandbox))) throw error;
        return true;
      }
    });
    await this.checkMachines(sandbox);
    return sandbox.state === 'running';
  }

  async hasEnded(sandbox) {
    const end = await this.rig.get(`/sandboxes/${sandbox.id}/events`);
    if (end.endReason === null) return false;
    const how = `${sandbox.id} ended as ${end.endReason} (${end.endDetail ?? 'no detail'})`;
    this.rig.note(how);
    if (!this.model.explains(sandbox, end)) throw new Violation(`${how}, and no call or fault explains that.`);
    Object.assign(sandbox, { state: 'ended', endedAt: Date.now() });
    this.rig.count('ends', end.endReason);
    return true;
  }

  async checkMachines({ id, state }) {
    const hosts = await this.rig.hostsServing(id);
    if (state === 'running' && hosts.length < 2) return;
    // One that is being moved can be seen first on one host and then on another, but not twice.
    const still = hosts.length > 0 && (await this.rig.hostsServing(id)).filter((host) => hosts.includes(host));
    if (still.length > (state === 'running' ? 1 : 0)) {
      throw new Violation(`${id} is ${state}, and can be reached on ${still.join(' and ')}.`);
    }
  }

  /** Each step that was answered is in the record once, with its checkpoint. */
  async checkRecord({ id, steps: answered }) {
    const steps = [];
    for (
      let page;
      (page = (await this.rig.get(`/sandboxes/${id}/steps?nextToken=${steps.length + 1}`)).steps).length > 0;
    ) {
      steps.push(...page);
    }
    for (const path of answered) {
      const found = steps.filter((step) => step.path === path || step.command?.startsWith(`>> ${path} `));
      if (found.length === 1 && found[0].checkpoint) continue;
      throw new Violation(`The record of ${id} has ${JSON.stringify(found)} for ${path}.`);
    }
    return true;
  }

  async expectGone(id) {
    const detail = await this.rig.get(`/sandboxes/${id}`).catch(() => undefined);
    if (detail) throw new Violation(`${id} has returned after its end.`);
  }

  expectText(sandbox, path, text) {
    if (text !== textOf(path)) throw new Violation(`${path} in ${sandbox.id} is not what was written.`);
  }

  /** It takes its turn after every call that is still on its way, and undoes a short timeout. */
  async #connect(sandbox) {
    sandbox.isDurable = false;
    sandbox.sdk = await Sandbox.connect(sandbox.id, { ...this.rig.sdkOptions(this.random), timeoutMs: HOUR_MS });
    Object.assign(sandbox, { state: 'running', mayExpire: false });
  }

  async #checkFiles(sandbox) {
    const askedAt = Date.now();
    const entries = [...(await sandbox.sdk.files.list(DISK)), ...(await sandbox.sdk.files.list(MEMORY))];
    const sizes = new Map(entries.filter(({ name }) => /^w\d+$/.test(name)).map(({ path, size }) => [path, size]));
    const match = sandbox.contents.find((contents) => contents.differences(sizes).length === 0);
    if (!match) {
      const ways = sandbox.contents.map((contents) => contents.differences(sizes).join(', '));
      throw new Violation(`In ${sandbox.id}, ${ways.join('; or else ')}.`);
    }
    const path = this.random.pick(match.must);
    if (path) this.expectText(sandbox, path, await sandbox.sdk.files.read(path));
    Object.assign(sandbox, { contents: [match], seenAt: askedAt });
  }
}
