// test/e2e/export.test.ts shows that these are the texts that a real guest gets.
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { rootCertificates } from 'node:tls';
import { expect, test } from 'vitest';
import { randomId } from '../../../../domain/ids.ts';
import { publicAuthorities } from '../../../../host/agent/trust.ts';
import { Authority } from '../../../../host/network/authority.ts';
import { directory, file, image, layer, symlink } from '../../../support/images.ts';
import { describeTree } from './rig.ts';

const HOOK = `# Gives a login shell back the PATH of its image, sandbox or command.
if [ -n "\${AENV_PATH-}" ]; then export PATH="$AENV_PATH"; unset AENV_PATH; fi
`;
const BUNDLE = 'etc/ssl/certs/ca-certificates.crt';
const [PUBLIC, USERS] = rootCertificates.map((pem) => `${pem}\n`);

const IMAGE = [
  ...['sbin', 'lib', 'opt', 'etc', 'etc/ssl', 'etc/ssl/certs'].map((path) => directory(path)),
  file('etc/hostname', 'builder\n'),
  file('etc/hosts', '10.0.0.1 database'),
  symlink('etc/resolv.conf', '../run/resolv.conf'),
  file('etc/profile', 'PATH=/bin\n'),
  file('etc/machine-id'),
  file(BUNDLE, PUBLIC),
  file('opt/roots', PUBLIC),
];

export function ownFiles(rig) {
  const { certificate } = new Authority(rig.secret);
  const guest = { init: true, sealedEnv: rig.secret.encrypt({ SSL_CERT_FILE: '/opt/roots' }), sealedBuildEnv: '' };
  const written = (user = {}) => [
    ...['proc', 'sys', 'dev', 'lost+found'].map((path) => directory(path)),
    file('etc/hostname', user.hostname ?? `${randomId()}\n`),
    file(
      'etc/hosts',
      `127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n10.0.0.1 database\n127.0.1.1\tx # set by aenv\n${user.hosts ?? ''}`,
    ),
    file('etc/resolv.conf', `nameserver 169.254.0.22\n${user.resolver ?? ''}`),
    file('etc/profile', `PATH=/bin\n\n${HOOK}`),
    file('etc/profile.d/00-aenv-path.sh', HOOK),
    symlink('etc/mtab', '/proc/mounts'),
    file('etc/machine-id', `${'a'.repeat(32)}\n`),
    symlink('sbin/modprobe', '/dev/.aenv/modprobe'),
    symlink('lib/modules/6.12.0/kernel', '/dev/.aenv/modules/kernel'),
    file('usr/local/share/ca-certificates/e2b-ca.crt', certificate),
    symlink('etc/ssl/certs/e2b-ca.pem', '/usr/local/share/ca-certificates/e2b-ca.crt'),
    symlink('etc/ssl/certs/0123abcd.0', 'e2b-ca.pem'),
    file(BUNDLE, PUBLIC + certificate + (user.certificate ?? '')),
    file('opt/roots', PUBLIC + certificate),
  ];

  test("none is in the layer, and an image of one layer has the source's in their place", async () => {
    const source = await rig.pull(image([layer(IMAGE)]));
    const layered = await rig.archive(await rig.snapshot(source, [written()], guest));
    expect(await layered.names()).toEqual([]);
    const fromArchive = { ...source, origin: { ...source.origin, image: undefined } };
    const whole = await rig.archive(await rig.snapshot(fromArchive, [written()], guest));
    expect(whole.notes).toEqual(['The image is one layer, because its source image did not come from a registry.']);
    expect(await describeTree(await whole.unpack())).toEqual(await describeTree(await layered.unpack()));
  });

  test("a user's own change to one stays", async () => {
    const user = {
      hostname: 'mine\n',
      hosts: '10.0.0.2 cache\n',
      resolver: 'search example.test\n',
      certificate: USERS,
    };
    const changes = [...written(user), file('lib/modules/6.12.0/build/Makefile')];
    const archive = await rig.archive(await rig.snapshot(await rig.pull(image([layer(IMAGE)])), [changes], guest));
    const paths = ['etc/hostname', 'etc/hosts', 'etc/resolv.conf', BUNDLE, 'lib/modules/6.12.0/build/Makefile'];
    expect((await archive.names()).filter((name) => !name.endsWith('/'))).toEqual(paths);
    const root = await archive.unpack();
    expect(await Promise.all(paths.map((path) => readFile(join(root, path), 'utf8')))).toEqual([
      ...[user.hostname, `10.0.0.1 database\n${user.hosts}`, user.resolver, PUBLIC + USERS, ''],
    ]);
  });

  test('an image that had no bundle gets none, and no machine id', async () => {
    const changes = [file(BUNDLE, `${publicAuthorities().trimEnd()}\n${certificate}`), file('etc/machine-id', 'a\n')];
    const archive = await rig.archive(
      await rig.snapshot(await rig.pull(image([layer([file('a')])])), [changes], guest),
    );
    expect(await archive.names()).toEqual(['etc/', 'etc/machine-id']);
    expect(await readFile(join(await archive.unpack(), 'etc/machine-id'), 'utf8')).toBe('');
  });
}
