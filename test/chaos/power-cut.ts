// Every process of a host dies at once, what it had not synced is lost, and it starts again with the same home.
import { execFileSync } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { readdirSync, rmSync, writeFileSync } from 'node:fs';
import { join, parse } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { eventually } from '../support/server.ts';
import { createFrom, kill } from './calls.ts';
import { createFromName, noteDurability, snapshotAs } from './names.ts';

const ip = ({ enter: [file, ...args] }, ...words) => String(execFileSync(file, [...args, 'ip', ...words]));

function killAll(host) {
  const left = host.processes();
  for (const { pid } of left) {
    try {
      process.kill(pid, 'SIGKILL');
    } catch {
      // It has ended.
    }
  }
  return left.length === 0;
}

async function cutAndRestart({ rig, model, checker }, host) {
  const [{ address: mac }] = JSON.parse(ip(host, '-json', 'link', 'show', 'eth0'));
  // The network goes first, so that nobody hears of a closed connection.
  ip(host, 'link', 'delete', 'eth0');
  model.powerCut(readdirSync(join(host.home, 'host/ledger/open')).map((name) => parse(name).name));
  await Promise.all([host.stop('SIGKILL'), eventually(() => killAll(host))]);
  host.namespace.kill('SIGKILL');

  host.disk.losePower();
  rmSync(join(host.disk.path, 'slow-disk'), { force: true });
  await host.plugIn(Number(host.address.split('.').at(-1)), { ...host.settings, CHAOS_BOOT_ID: randomUUID() });
  ip(host, 'link', 'set', 'eth0', 'address', mac);
  await host.start();
  await checker.until(
    `The return of ${host.name}`,
    async () => (await rig.get(`/nodes/${host.name}`)).state === 'ready',
  );
}

/** It comes just after a name with a durable version has been taken again, and hits the host that has the new one. */
export async function powerCut(client) {
  const { rig, model, checker, random } = client;
  const name = await checker.until('A free name', () => model.claimName(random));
  const sandbox = await checker.until('A create', async () => {
    const [born] = (await createFrom(client)).born;
    return born?.state === 'running' && born;
  });
  await checker.until(`A snapshot as ${name.id}`, () => snapshotAs(client, sandbox, name));
  await checker.until(`A durable ${name.id}`, () => noteDurability(client, name));

  const host = rig.fleet.hostOf({ sandboxId: sandbox.id });
  if (host) {
    const slowDisk = join(host.disk.path, 'slow-disk');
    writeFileSync(slowDisk, '');
    await snapshotAs(client, sandbox, name);
    // Or in the middle of the syncs and uploads that have piled up.
    if (random.between(0, 2) === 0) {
      rmSync(slowDisk);
      await sleep(random.between(0, 300));
    }
    await model.losing(host.name, () => cutAndRestart(client, host));
    await createFromName(client, name);
  }
  name.busy = false;
  if (await checker.settle(sandbox)) await kill(client, sandbox);
  return host !== undefined;
}
