import { execFileSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import {
  chmodSync,
  globSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  readlinkSync,
  rmSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from 'node:fs';
import { dirname, join } from 'node:path';
import { Volume } from 'e2b';
import { expect, test } from 'vitest';
import { AENV } from '../../support/server.ts';
import { folderOf } from '../../support/volumes.ts';

export function cliTests(world) {
  const { user } = world;
  const aenv = (...args) => user.node([AENV, 'volume', ...args], { env: world.server.env });
  const local = (path) => join(user.home, path);

  test('a folder goes in and comes out the same', async () => {
    expect((await aenv('create', 'files', '--size-mb', '20')).stdout).toBe('files');
    mkdirSync(local('tree/empty'), { recursive: true });
    mkdirSync(local('tree/a b'), 0o750);
    writeFileSync(local('tree/a b/ü?#%+&'), randomBytes(2 ** 21));
    writeFileSync(local('tree/run'), '', { mode: 0o755 });
    for (let at = 0; at < 20; at++) writeFileSync(local(`tree/${at}`), `${at}`);
    symlinkSync('run', local('tree/link'));
    expect((await aenv('upload', 'files', 'tree', '--uid', '1000')).stderr).toMatch(
      /Skipped .*link.*\nUploaded \/tree \(22 files/,
    );
    rmSync(local('tree/link'));
    await aenv('upload', 'files', 'tree/1', 'new/name');
    const volume = await Volume.connect('files');
    expect([await volume.readFile('/new/name'), (await volume.getInfo('/tree/run')).uid]).toEqual(['1', 1000]);

    await aenv('download', 'files', '/tree', 'copy');
    execFileSync('diff', ['--recursive', local('tree'), local('copy')]);
    expect(['run', 'a b'].map((name) => statSync(local(`copy/${name}`)).mode & 0o777)).toEqual([0o755, 0o750]);
    await expect(aenv('download', 'files', 'new/name', 'copy/2')).rejects.toThrow('add --force');
    await aenv('download', 'files', 'new/name', 'copy/2', '--force');
    expect(readFileSync(local('copy/2'), 'utf8')).toBe('1');

    writeFileSync(local('large'), Buffer.alloc(2 ** 26));
    await expect(aenv('upload', 'files', 'large')).rejects.toThrow('is full');
    expect((await aenv('ls', '-o', 'table')).stdout).toMatch(/^files +\S+ +2(\.\d)? MiB +20 MiB /m);
    await expect(aenv('rm', 'files', '..')).rejects.toThrow("Give a volume's name");
    expect((await aenv('rm', 'files')).stdout).toBe('files');
    await expect(aenv('download', 'files', '/')).rejects.toThrow('Volume files was not found');
  });

  test("a download follows none of a guest's links, and keeps no setuid bit or pipe", async () => {
    const volume = await Volume.create('hostile');
    await volume.writeFile('/mark', '');
    const root = dirname(globSync(join(folderOf(world.server, volume), '*/mark'))[0]);
    chmodSync(join(root, 'mark'), 0o6755);
    mkdirSync(local('outside'));
    symlinkSync(local('outside'), join(root, 'way'));
    execFileSync('mkfifo', [join(root, 'pipe')]);
    expect((await aenv('download', 'hostile', '/', 'got/')).stderr).toContain('Skipped ./pipe');
    expect([readlinkSync(local('got/way')), statSync(local('got/mark')).mode & 0o7777]).toEqual([
      local('outside'),
      0o755,
    ]);

    // The link that the first download left is now the name of a folder.
    rmSync(join(root, 'way'));
    await volume.writeFile('/way/planted', 'text', { force: true });
    await aenv('download', 'hostile', '/', 'got/', '--force');
    await aenv('download', 'hostile', '/way', 'got/', '--force');
    expect([readdirSync(local('got/way')), readdirSync(local('outside'))]).toEqual([['planted'], []]);
  });
}
