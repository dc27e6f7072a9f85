// Each fault returns once it is mended, or false if it found nothing to act on.
import { readFileSync } from 'node:fs';
import { release } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { isOlder } from '../../host/vmm/identity.ts';
import { createFrom, kill, write } from './calls.ts';
import { damageCache, damageHost, damageStore } from './damage.ts';
import { hangDatabase, killDatabase } from './database.ts';
import { flushFirewall } from './firewall.ts';
import { hangTemporal, hangWorker } from './hangs.ts';
import { Violation } from './model.ts';
import { powerCut } from './power-cut.ts';
import { HOUR_MS } from './rig.ts';

const QUICK_REFUSAL_MS = 10_000;

const linger = ({ random }, mostMs) => sleep(random.between(0, mostMs));

function signal(pid, name) {
  try {
    return process.kill(pid, name);
  } catch {
    return false;
  }
}

/** Returns the serving process, if one got the signal. */
function signalDaemon(host, name) {
  // An older kernel fails the requests that are in flight.
  if (isOlder(release(), '6.9')) return undefined;
  const server = host.processes().find(({ command }) => /aenv-blockd serve/.test(command));
  return server && signal(server.pid, name) ? server : undefined;
}

async function hangDaemon({ checker }, host) {
  const stopped = signalDaemon(host, 'SIGSTOP');
  if (!stopped) return false;
  await checker.until('The end of the hung block daemon', () =>
    host.processes().every(({ pid }) => pid !== stopped.pid),
  );
}

async function killVolumeServer({ checker }, host) {
  const running = () => host.processes().find(({ command }) => /^\S*aenv-volumed /.test(command))?.pid;
  const pid = running();
  if (!pid || !signal(pid, 'SIGKILL')) return false;
  await checker.until('Another volume server', () => (running() ?? pid) !== pid);
}

async function restart(client, server) {
  await server.stop('SIGKILL');
  await linger(client, 1000);
  await server.start();
}

const untilNodeIs = ({ rig, checker }, { name }, state) =>
  checker.until(`${name} being ${state}`, async () => (await rig.get(`/nodes/${name}`)).state === state);

/** Its sandboxes have all been told once its workflow has ended. */
async function untilLost(client, host) {
  await untilNodeIs(client, host, 'lost');
  await client.checker.until('The news', () =>
    client.rig.fleet.temporal.workflow.getHandle(`host/${host.name}`).result(),
  );
}

async function killTemporal(client) {
  const { rig, model, checker, random } = client;
  const claimed = model.claim(random, ['running']);
  const sandbox = claimed && (await checker.settle(claimed)) && claimed;
  await rig.fleet.killTemporal();
  if (sandbox) {
    const begunAt = Date.now();
    const refusal = await rig
      .call('POST', `/sandboxes/${sandbox.id}/timeout`, { timeout: HOUR_MS / 1000 })
      .catch(String);
    const took = Date.now() - begunAt;
    if (!refusal?.includes('503') || took > QUICK_REFUSAL_MS) {
      throw new Violation(`Without Temporal, a lifecycle call took ${took} ms and gave ${refusal}.`);
    }
    await sandbox.sdk.commands.run('true').catch((error) => {
      throw new Violation(`Without Temporal, a command failed in ${sandbox.id}: ${error.message}`);
    });
    sandbox.busy = false;
  }
  await linger(client, 6000);
  await rig.fleet.startTemporal();
}

function killVmm({ rig, model, random }, host) {
  const { pid, cwd } = random.pick(host.processes().filter(({ command }) => /^\S*qemu-system/.test(command))) ?? {};
  // Stopped first, so that it cannot be given to a sandbox between the look and the kill.
  if (!pid || !signal(pid, 'SIGSTOP')) return false;
  return model.harming(async () => {
    try {
      model.machineKilled(readFileSync(join(cwd, 'sandbox'), 'utf8'));
    } catch {
      rig.note('that VMM was of no sandbox yet');
    }
    signal(pid, 'SIGKILL');
  });
}

/** The machine dies in the very moment in which its client has an answer. */
async function killAfterStep(client) {
  const { rig, model, checker } = client;
  const sandbox = await checker.until('A create', async () => {
    const [born] = (await createFrom(client, undefined, { checkpoints: true })).born;
    return born?.state === 'running' && born;
  });
  const pid = rig.fleet.hostOf({ sandboxId: sandbox.id })?.vmmOf(sandbox.id);
  await write(client, sandbox, { byAppending: true });
  await model.harming(async () => pid && signal(pid, 'SIGKILL'));
  if (await checker.settle(sandbox)) await kill(client, sandbox);
}

async function crash(client) {
  const { rig, model, crashes, checker, random, request } = client;
  if (!(await crashes.provoke(random, () => model.builds === 0 && request('build')))) return false;
  const host = await checker.until('The crash', () => rig.hosts.find(({ running }) => !running));
  rig.note(`${host.name} died at ${crashes.record()}`);
  await host.start();
}

export const FAULTS = {
  'kill-api': { weight: 4, run: (client) => restart(client, client.random.pick(client.rig.fleet.apiServers)) },
  'kill-worker': { weight: 2, run: restart },
  crash: { weight: 12, run: crash },
  'kill-daemon': { weight: 4, run: (_client, host) => signalDaemon(host, 'SIGKILL') !== undefined },
  'hang-daemon': { weight: 2, run: hangDaemon },
  'kill-volume-server': { weight: 2, run: killVolumeServer },
  'kill-vmm': { weight: 3, run: killVmm },
  'kill-after-step': { weight: 2, run: killAfterStep },
  'kill-temporal': { weight: 3, run: killTemporal },
  'hang-temporal': { weight: 2, run: hangTemporal },
  'kill-database': { weight: 3, run: killDatabase },
  'hang-database': { weight: 2, run: hangDatabase },
  'hang-worker': { weight: 2, run: hangWorker },
  'kill-store': {
    weight: 1,
    run: ({ rig: { fleet }, model }) => model.harming(() => fleet.s3.stop().then(() => fleet.s3.start())),
  },
  'slow-store': {
    weight: 2,
    async run({ rig, random }) {
      for (let stalls = random.between(2, 6); stalls > 0; stalls--) {
        rig.fleet.s3.process.kill('SIGSTOP');
        await sleep(1000);
        rig.fleet.s3.process.kill('SIGCONT');
        await sleep(30);
      }
    },
  },
  'cut-off': {
    weight: 2,
    async run(client, host) {
      host.cutOff();
      await linger(client, 6000);
      host.heal();
      await untilNodeIs(client, host, 'ready');
    },
  },
  'lose-host': {
    weight: 1,
    run: (client, host) =>
      client.model.losing(host.name, async () => {
        const { rig, model, checker, random } = client;
        const isForGood = random.between(0, 1) === 1;
        await (isForGood ? host.destroy() : host.cutOff());
        await Promise.all([untilLost(client, host), isForGood && rig.addHost()]);
        if (isForGood) return;
        const stale = [...model.sandboxes.keys()].filter((id) => host.vmmOf(id));
        host.heal();
        await checker.until(`The return of ${host.name}`, async () => {
          for (const id of stale) {
            if (
              (await rig.hostsServing(id)).includes(host.name) &&
              (await rig.get(`/sandboxes/${id}/events`)).endReason
            )
              throw new Violation(`${id} was lost, and can be reached again on ${host.name}.`);
          }
          return (await rig.get(`/nodes/${host.name}`)).state === 'ready';
        });
      }),
  },
  'full-disk': {
    weight: 3,
    run: (client, host) =>
      client.model.harming(async () => {
        const { rig, random } = client;
        rig.leaveRoom(host, random.pick([0, 0, 2 ** 16, 2 ** 21]));
        await sleep(random.between(2000, 5000));
        // Neither a death nor a restart may need room.
        const also = random.pick([killVmm, restart, undefined]);
        await also?.(client, host);
        rig.leaveRoom(host);
      }),
  },
  'flush-firewall': { weight: 2, run: flushFirewall },
  'power-cut': { weight: 2, run: powerCut },
  'flip-cache': { weight: 2, run: damageCache },
  'flip-host': { weight: 2, run: damageHost },
  'flip-store': { weight: 2, run: damageStore },
};
