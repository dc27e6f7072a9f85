import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { chmod, mkdir, symlink, utimes, writeFile } from 'node:fs/promises';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { gzipSync, zstdCompressSync } from 'node:zlib';
import * as fc from 'fast-check';
import { describe, expect, onTestFinished, test } from 'vitest';
import { Uploads } from '../../cli/client/uploads.ts';
import { BuildContext } from '../../cli/dockerfile/context.ts';
import { parseDockerfile } from '../../cli/dockerfile/parse.ts';
import { planBuild, unusedArgs } from '../../cli/dockerfile/plan.ts';
import { labelOf } from '../../cli/dockerfile/stage.ts';
import { expand } from '../../cli/dockerfile/words.ts';
import { readTextFile } from '../../config/text-file.ts';
import { DockerBuild } from '../../domain/builds/docker.ts';
import { AenvError } from '../../domain/errors.ts';
import { cachedPart } from '../../host/builds/disks.ts';
import { file, tar } from '../support/image-tar.ts';
import { folderWith } from '../support/setup.ts';

const IMAGE = { env: { PATH: '/opt/bin:/bin', LANG: 'C' }, entrypoint: ['/init'], cmd: ['bash'] };

async function planIn(folder, { args = {}, ...options } = {}) {
  const path = join(folder, 'Dockerfile');
  const uploads = new Uploads(await folderWith());
  const build = await planBuild(parseDockerfile(await readTextFile(path), 'Dockerfile'), {
    context: await BuildContext.open(folder, path),
    uploads,
    inspect: async (image) => ({ ...IMAGE, image: `${image}@pinned` }),
    buildArgs: new Map(Object.entries(args)),
    ...options,
  });
  expect(DockerBuild.safeParse(build).error).toBeUndefined();
  const read = (step, ...flags) =>
    String(execFileSync('tar', [...flags, '-f', uploads.paths.get(step.from.filesHash)]));
  const names = (step) => read(step, '-t').split('\n').filter(Boolean);
  return { ...build, steps: build.stages.at(-1).steps, read, names };
}

const plan = async (text, files = {}, options) => planIn(await folderWith({ Dockerfile: text, ...files }), options);
const commands = async (text, options) =>
  (await plan(`FROM a\n${text}`, {}, options)).steps.filter(({ argv }) => argv).map(({ argv }) => argv.at(-1));

test.each([
  ['$a-${a}b$', 'one-oneb$'],
  [`'$a' "$a \\$a \\n" \\$a`, '$a one $a \\n $a'],
  ['${none:-x$a} ${empty:-x} ${empty-x}.', 'xone x .'],
  ['${a:+y} ${empty:+y}.${empty+y} ${none+y}.', 'y .y .'],
  ['${none:-${also:-"}"}}', '}'],
  ['${path#*/} ${path##*/} ${path%.*} ${path%%.*}', 'b/c.tar.gz c.tar.gz a/b/c.tar a/b/c'],
  ['${path/./-} ${path//./-} ${path#\\*}', 'a/b/c-tar.gz a/b/c-tar-gz a/b/c.tar.gz'],
  ['$(date) $constructor', '$(date) '],
])('%s expands to %s', (text, expected) => {
  const variables = new Map(Object.entries({ a: 'one', empty: '', path: 'a/b/c.tar.gz' }));
  expect(expand(text, { variables, escape: '\\' })).toBe(expected);
});

describe('instructions', () => {
  test('ENV sees the image, and the variables from before its own line', async () => {
    const { steps } = await plan(
      'FROM a\nENV PATH=/x:$PATH A="1 2" B=$A\nENV C  it is\\ $A\nWORKDIR /a b/$A\nUSER ${U:-app}',
    );
    expect(steps).toMatchObject([
      { type: 'ENV', variables: { PATH: '/x:/opt/bin:/bin', A: '1 2', B: '' } },
      { type: 'ENV', variables: { C: 'it is 1 2' }, label: 'Dockerfile:3 ENV C it is\\ $A' },
      { type: 'WORKDIR', path: '/a b/1 2' },
      { type: 'USER', user: 'app' },
    ]);
  });

  test('an ARG holds from its line on, in its stage and in those that start from it', async () => {
    const text = `ARG V=1 HIDDEN=h\nFROM a:$V AS one\nRUN x\nARG V W=w$V TARGETARCH UNSET\nFROM one\nARG LANG=no\nWORKDIR $LANG$HIDDEN\nRUN y`;
    const args = { V: '2', TYPO: 't', https_proxy: 'p' };
    const { stages, steps } = await plan(text, {}, { args });
    expect(stages[0].from).toEqual({ image: 'a:2@pinned' });
    expect(stages[0].steps[0].buildArgs).toEqual({ https_proxy: 'p', HTTPS_PROXY: 'p' });
    expect(steps[0].path).toBe('no');
    expect(steps[1].buildArgs).toEqual({ https_proxy: 'p', HTTPS_PROXY: 'p', V: '2', W: 'w2', TARGETARCH: 'amd64' });
    expect(steps[1].overrides).toEqual({ LANG: 'no' });
    expect(unusedArgs(parseDockerfile(text, ''), new Map(Object.entries(args)))).toEqual(['TYPO']);
  });

  // The image has LANG=C.
  test.each([
    ['ARG LANG', { LANG: 'given' }, 'given', 'C'],
    ['ARG LANG', { LANG: '' }, '', 'C'],
    ['ARG LANG', {}, 'C', 'C'],
    ['', { LANG: 'given' }, 'C', 'C'],
    ['ARG LANG=$LANG.UTF-8', {}, 'C.UTF-8', 'C'],
    ['ARG LANG=first\nARG LANG', {}, 'first', 'C'],
    ['ENV LANG=env\nARG LANG=arg', {}, 'arg', 'env'],
    ['ARG LANG\nENV LANG=env', { LANG: 'given' }, 'env', 'env'],
    ['ARG LANG\nENV LANG=$LANG', { LANG: 'given' }, 'given', 'given'],
    ['ARG LANG\nENV LANG=env\nARG LANG', { LANG: 'given' }, 'given', 'env'],
    ['ARG LANG\nFROM one', { LANG: 'given' }, 'given', 'C'],
    ['ENV LANG=env\nFROM one\nARG LANG', { LANG: 'given' }, 'given', 'env'],
    ['ARG LANG\nFROM a', { LANG: 'given' }, 'C', 'C'],
  ])('the later of ARG and ENV holds: %j with %j', async (text, args, seen, kept) => {
    const { stages, steps } = await plan(`FROM a AS one\n${text}\nWORKDIR /$LANG\nRUN x`, {}, { args });
    const env = Object.assign({}, IMAGE.env, ...stages.flatMap((stage) => stage.steps.map((step) => step.variables)));
    const [{ path }, { buildArgs, overrides }] = steps.slice(-2);
    expect([path, { ...buildArgs, ...env, ...overrides }.LANG, env.LANG]).toEqual([`/${seen}`, seen, kept]);
  });

  test.each([
    ['ARG LANG', 'LANG', 2],
    ['ARG V', 'V', 2],
    ['ARG V\nENV V=fixed', 'V', 1],
    ['', 'http_proxy', 1],
    ['ARG http_proxy', 'http_proxy', 2],
  ])('after %j, two values of %s give %i cache keys', async (text, name, count) => {
    const keyOf = async (value) =>
      JSON.stringify(cachedPart((await plan(`FROM a\n${text}\nRUN x`, {}, { args: { [name]: value } })).steps.at(-1)));
    expect(new Set([await keyOf('one'), await keyOf('two')]).size).toBe(count);
  });

  test('RUN is left to the shell, across continuations, comments and blank lines', async () => {
    expect(await commands('RUN a $X \\  \n  # note\n\n  && b\\\nc # kept\nRUN d \\\\\nRUN [ -f x ]')).toEqual([
      'a $X   && bc # kept',
      'd \\\\',
      '[ -f x ]',
    ]);
    const { steps } = await plan('# escape=`\nFROM a\nRUN ["a", `\n "$b"]\nSHELL ["bash", "-ec"]\nRUN c\\');
    expect(steps.map(({ argv }) => argv)).toEqual([
      ['a', '$b'],
      ['bash', '-ec', 'c\\'],
    ]);
  });

  test('here-documents', async () => {
    const text = `RUN <<EOF\n# kept\n\nFROM \\\nEOF\nRUN cat <<-'A' 3<< B >x\n\t$a\n\tA\nb\nB\nRUN echo "1 <<2"\nRUN last`;
    expect(await commands(text)).toEqual([
      '# kept\n\nFROM \\\n',
      `cat <<-'A' 3<< B >x\n$a\nA\nb\nB`,
      'echo "1 <<2"',
      'last',
    ]);
  });

  test('a here-document with #! runs under that interpreter', async () => {
    const { steps } = await plan('FROM a\nRUN <<EOF\n#!/usr/bin/env node\nconsole.log(`$0 ${1 + 1}`)\nEOF');
    expect(steps[0].argv.slice(-3)).toEqual([
      '#!/usr/bin/env node\nconsole.log(`$0 ${1 + 1}`)\n',
      '/usr/bin/env',
      'node',
    ]);
  });

  test.each([
    ['EXPOSE 80\nLABEL a=b', undefined],
    ['CMD ["serve", "it\'s $X"]', ['/init', 'serve', "it's $X"]],
    ['ENTRYPOINT ["run"]', ['run']],
    ['CMD ["x"]\nENTRYPOINT ["run"]', ['run', 'x']],
    ['ENTRYPOINT []\nCMD a && b', ['/bin/sh', '-c', 'a && b']],
  ])('%j starts %s', async (text, startCmd) => {
    expect((await plan(`FROM a\n${text}`)).startCmd).toEqual(startCmd);
  });

  test('what describes the image is kept for an export, through the stages that it descends from', async () => {
    const text = `FROM a AS one\nARG P="80 53/UDP"\nEXPOSE $P\nLABEL a=1 "b c"="d $P"\nCMD ["x"]
FROM a AS unused\nEXPOSE 1
FROM one\nEXPOSE 80 6000-6010\nLABEL a 2 3\nVOLUME /data\nSTOPSIGNAL SIGQUIT\nENTRYPOINT ["run"]`;
    expect((await plan(text)).settings).toEqual({
      ...{ entrypoint: ['run'], cmd: [], exposedPorts: ['80/tcp', '53/udp', '6000-6010/tcp'], volumes: ['/data'] },
      ...{ labels: { a: '2 3', 'b c': 'd 80 53/UDP' }, stopSignal: 'SIGQUIT' },
    });
  });

  test("an image's SHELL is inherited, and its ONBUILD runs at FROM but not at COPY --from", async () => {
    const settings = { bash: { shell: ['bash', '-ec'] }, triggers: { onBuild: ['RUN make'] } };
    const inspect = async (image) => ({ ...IMAGE, image, ...settings[image] });
    const { steps } = await plan('FROM bash\nRUN x\nCOPY --from=triggers /a /a', {}, { inspect });
    expect(steps[0].argv).toEqual(['bash', '-ec', 'x']);
    expect(steps).toHaveLength(2);
    expect((await plan('\nFROM triggers\nRUN own', {}, { inspect })).steps.map(({ label }) => label)).toEqual([
      'Dockerfile:2 ONBUILD RUN make',
      'Dockerfile:3 RUN own',
    ]);
  });

  test("a stage's ONBUILD runs in its children, with their variables, and not in theirs", async () => {
    const text = `FROM a AS one\nONBUILD ARG V\nonbuild RUN <<EOF\nx\nEOF\nONBUILD WORKDIR /$V$W\nENV W=w
FROM one AS two\nRUN y\nFROM two\nRUN z`;
    const { stages } = await plan(text, {}, { args: { V: 'v' } });
    expect(stages.map(({ steps }) => steps.map(({ argv, path, type }) => argv?.at(-1) ?? path ?? type))).toEqual([
      ['ENV'],
      ['x\n', '/vw', 'y'],
      ['z'],
    ]);
    const given = new Map(Object.entries({ V: '', OF_IMAGE: '', TYPO: '' }));
    expect(unusedArgs(parseDockerfile(text, ''), given, ['arg OF_IMAGE=1'])).toEqual(['TYPO']);
  });

  test.each([
    ['FROM b', 'Dockerfile:1: the image has a bad ONBUILD: FROM cannot follow ONBUILD'],
    ['COPY absent /', 'Dockerfile:1: ONBUILD COPY: absent is not in the build context'],
  ])("an image's ONBUILD %s fails at its FROM", async (trigger, message) => {
    const inspect = async (image) => ({ ...IMAGE, image, onBuild: [trigger] });
    await expect(plan('FROM a', {}, { inspect })).rejects.toThrow(message);
  });

  test.each([
    ['https://me:p@ss@host/a@1?token=x#y /f', 'https://host/a@1 /f'],
    ['["https://host?token=a@b","http://me@host/b?c", "/f"]', '["https://host","http://host/b", "/f"]'],
    ['a?.txt /f', 'a?.txt /f'],
  ])('ADD %s is labelled %s', (written, shown) => {
    const [instruction] = parseDockerfile(`ADD ${written}`, 'Dockerfile').instructions;
    expect(labelOf(instruction)).toBe(`Dockerfile:1 ADD ${shown}`);
  });

  test('HEALTHCHECK is the ready command of what is started', async () => {
    const health = 'FROM a\nHEALTHCHECK --interval=5s CMD ["check"]\n';
    expect((await plan(`${health}CMD x`)).readyCmd).toEqual(['check']);
    expect((await plan(health)).readyCmd).toBeUndefined();
  });
});

describe('stages', () => {
  const TEXT = `FROM a AS Tools\nRUN t\nFROM unused\nCOPY missing /\nFROM scratch AS data\nFROM tools
COPY --from=2 --chown=1:2 --chmod=0640 /x/*.so $LANG /lib/\nCOPY --from=b:1 /y .\nCOPY --from=TOOLS /z /z`;

  test('only those that the template needs are built, each before its user', async () => {
    const { stages, steps } = await plan(TEXT);
    expect(stages.map(({ from }) => from)).toEqual([
      { image: 'a@pinned' },
      { image: 'scratch' },
      { image: 'b:1@pinned' },
      { stage: 0 },
    ]);
    expect(steps).toMatchObject([
      { from: { stage: 1 }, sources: ['/x/*.so', 'C'], dest: '/lib/', owner: '1:2', mode: 0o640 },
      { from: { stage: 2 }, dest: './' },
      { from: { stage: 0 }, dest: '/z' },
    ]);
  });

  test('--image replaces what the template descends from, and --target picks a stage', async () => {
    expect((await plan(TEXT, {}, { image: 'other' })).stages[0].from).toEqual({ image: 'other@pinned' });
    expect((await plan(TEXT, {}, { target: 'tools' })).stages).toHaveLength(1);
  });
});

describe('RUN --mount', () => {
  const OWNED = { uid: 0, gid: 0 };
  const CACHE = { type: 'cache', readOnly: false, source: '/', mode: 0o755, ...OWNED };
  const SECRET = { type: 'secret', required: false, mode: 0o400, ...OWNED };

  test.each([
    ['type=cache,target=/a//$LANG/', { ...CACHE, target: '/a//C/', id: '/a/C' }],
    [
      'TYPE=cache,dst="/a b",id=x,sharing=locked,ro,mode=0700,uid=1,gid=2',
      { ...CACHE, target: '/a b', id: 'x', readOnly: true, mode: 0o700, uid: 1, gid: 2 },
    ],
    [`type=tmpfs,'"target=a,b"',size=1.5m`, { type: 'tmpfs', target: 'a,b', readOnly: false, bytes: 1.5 * 2 ** 20 }],
    ['type=secret,id=dir/key', { ...SECRET, id: 'dir/key', target: '/run/secrets/key' }],
    ['type=secret,target=/root/.npmrc,required', { ...SECRET, id: '.npmrc', target: '/root/.npmrc', required: true }],
    ['type=secret,id=key,env=KEY,required=false', { ...SECRET, id: 'key', env: 'KEY' }],
    ['from=b,src=x,target=y,rw', { type: 'bind', from: { stage: 0 }, source: '/x', target: 'y', readOnly: false }],
  ])('%s', async (written, mount) => {
    expect((await plan(`FROM a\nRUN --mount=${written} x`)).steps[0].mounts).toEqual([mount]);
  });

  test('a step without flags keeps the cache key that it had', async () => {
    const { steps } = await plan('FROM a\nRUN --network=default --security=sandbox x\nRUN --network=none x');
    expect(JSON.stringify(cachedPart(steps[0]))).toBe('{"type":"RUN","argv":["/bin/sh","-c","x"],"buildArgs":{}}');
    expect(steps[1].network).toBe('none');
  });

  test('a bind mount uploads what .dockerignore leaves', async () => {
    const files = { 'src/a': '', 'src/b.log': '', '[x]': '', '.dockerignore': '**/*.log' };
    const { steps, names } = await plan('FROM a\nRUN --mount=src=src,target=/s --mount=src=[x],target=/x y', files);
    expect(steps[0].mounts.map((mount) => [mount.readOnly, mount.source, names(mount)])).toEqual([
      [true, '.', ['a']],
      [true, 'file', ['file']],
    ]);
  });

  test('what comes from several stages is gathered in one', async () => {
    const { stages, steps } = await plan('FROM a\nRUN --mount=from=b,target=/b --mount=from=c,src=[c],target=/c x');
    expect(stages[2].steps).toMatchObject([
      { from: { stage: 0 }, sources: ['/'], dest: '/0' },
      { from: { stage: 1 }, sources: ['/\\[c]'], dest: '/1' },
    ]);
    expect(steps[0].mounts).toMatchObject(['/0', '/1'].map((source) => ({ from: { stage: 2 }, source })));
  });
});

describe('COPY and ADD', () => {
  const FILES = { 'a.txt': 'a', '.b.txt': 'b', 'c d': 'c', 'src/x': 'x', 'src/deep/y': 'y' };

  test.each([
    ['a.txt /new', ['a.txt'], ['a.txt']],
    ['["c d", "/to/"]', ['.'], ['c d']],
    ['src /to', ['.'], ['deep', 'deep/y', 'x']],
    ['*.txt none* src/d??p /to/', ['.'], ['.b.txt', 'a.txt', 'y']],
    ['../../[a].txt /to/', ['.'], ['a.txt']],
    ['--parents a.txt src/*/y /to', ['.'], ['a.txt', 'src/deep/y']],
    ['--parents ./src/./deep /to', ['.'], ['deep', 'deep/y']],
    ['--parents **/? /to', ['.'], ['src/deep/y', 'src/x']],
    ['--parents --exclude=src/deep src /to', ['.'], ['src', 'src/x']],
    ['--parents=false src/x /to/', ['.'], ['x']],
    ['--exclude=*.txt --exclude=y --exclude=D* . /to', ['.'], ['c d', 'src', 'src/deep', 'src/deep/y', 'src/x']],
    ['--exclude=**/y src /to', ['.'], ['deep', 'x']],
    ['--exclude=* --exclude=!deep/y src /to', ['.'], ['deep/y']],
    ['--exclude=.* *.txt /to/', ['.'], ['a.txt']],
  ])('COPY %s', async (words, sources, expected) => {
    const { steps, names } = await plan(`FROM a\nCOPY ${words}`, FILES);
    expect([steps[0].sources, names(steps[0])]).toEqual([sources, expected]);
  });

  test('a link that is named is followed within the context, and one in a folder stays a link', async () => {
    const folder = await folderWith({
      Dockerfile: 'FROM a\nCOPY src/up /x\nCOPY src /y',
      'etc/passwd': 'ours',
      ...FILES,
    });
    await symlink('/etc/passwd', join(folder, 'src/up'));
    const { steps, read } = await planIn(folder);
    expect(read(steps[0], '-xO')).toBe('ours');
    expect(read(steps[1], '-tv')).toMatch(/^l.* 0\/0 .* up -> \/etc\/passwd$/m);
  });

  test('the hash follows content and modes, and not times', async () => {
    const folder = await folderWith({ Dockerfile: 'FROM a\nCOPY src /', ...FILES });
    const hash = async () => (await planIn(folder)).steps[0].from.filesHash;
    const hashes = [await hash()];
    await utimes(join(folder, 'src/x'), 1, 1);
    expect(await hash()).toBe(hashes[0]);
    const path = join(folder, 'src/x');
    for (const change of [() => chmod(path, 0o600), () => writeFile(path, 'z'), () => mkdir(`${path}-empty`)]) {
      await change();
      hashes.push(await hash());
    }
    expect(new Set(hashes).size).toBe(4);
  });

  test.each([
    ['src\n!src/deep/y\n*.txt\nc*', ['src', 'src/deep', 'src/deep/y']],
    ['*\n!**/x', ['src', 'src/x']],
    ['\uFEFF/src/\r\n# a.txt\r\nA.TXT\r\nc++\r\n.b.txt \r\n', ['a.txt', 'c d']],
  ])('.dockerignore %j', async (rules, expected) => {
    const files = { ...FILES, 'c++': '', '.dockerignore': `${rules}\nDockerfile\n.dockerignore` };
    const { steps, names } = await plan('FROM a\nCOPY . /', files);
    expect(names(steps[0])).toEqual(expected);
  });

  test("the Dockerfile's own ignore file wins", async () => {
    const files = { ...FILES, '.dockerignore': 'a.txt', 'Dockerfile.dockerignore': 'src' };
    await expect(plan('FROM a\nCOPY a.txt /\nCOPY src/x /', files)).rejects.toThrow('Dockerfile:3: src/x is excluded');
  });

  test('a here-document is a file, with variables unless its name is quoted', async () => {
    const { steps, read, names } = await plan(`FROM a\nCOPY <<one <<"two" /to/\n'$LANG' \\$x\none\n$LANG\ntwo`);
    expect([names(steps[0]), read(steps[0], '-xO')]).toEqual([['one', 'two'], `'C' $x\n$LANG\n`]);
  });

  test('ADD unpacks what is a tar, whatever its name', async () => {
    const archive = tar([file('in/side')]);
    const files = {
      plain: archive,
      gz: gzipSync(archive),
      zst: zstdCompressSync(archive),
      'text.tar.gz': gzipSync('x'),
    };
    const { steps, names } = await plan('FROM a\nADD plain gz text.tar.gz zst /to/\nCOPY gz /to/', files);
    expect(steps.map(names)).toEqual([['in/side'], ['in/side'], ['text.tar.gz'], ['in/side'], ['gz']]);
  });

  test('ADD fetches a URL, and checks its checksum', async () => {
    const server = createServer((req, res) => res.writeHead(req.url === '/f.txt' ? 200 : 404).end('fetched'));
    await once(server.listen(0, '127.0.0.1'), 'listening');
    onTestFinished(() => void server.close());
    const url = `http://127.0.0.1:${server.address().port}/f.txt`;
    const sum = createHash('sha256').update('fetched').digest('hex');
    const { steps, read } = await plan(`FROM a\nADD --checksum=sha256:${sum} ${url} /to/`);
    expect(read(steps[0], '-tv')).toMatch(/^-rw------- .* 7 .* f\.txt$/m);
    await expect(plan(`FROM a\nADD --checksum=sha256:0 ${url} /`)).rejects.toThrow(`has sha256:${sum}`);
    await expect(plan(`FROM a\nADD ${url}x /`)).rejects.toThrow('status 404');
  });

  test("ADD sends a URL's login and query, and shows neither", async () => {
    const isKnown = ({ url, headers }) => url === '/f?k=v' && headers.authorization === `Basic ${btoa('me:p@ss')}`;
    const server = createServer((req, res) => res.writeHead(isKnown(req) ? 200 : 401).end('fetched'));
    await once(server.listen(0, '127.0.0.1'), 'listening');
    onTestFinished(() => void server.close());
    const host = `127.0.0.1:${server.address().port}`;
    const { steps, names } = await plan(`FROM a\nADD http://me:p%40ss@${host}/f?k=v /to/`);
    expect(names(steps[0])).toEqual(['f']);
    await expect(plan(`FROM a\nADD http://me:wrong@${host}/f?k=v /`)).rejects.toThrow(
      ` http://${host}/f could not be fetched (status 401)`,
    );
  });
});

test.each([
  ['RUN x\nFROM a', '1: RUN stands before the first FROM'],
  ['FROM a\nRUN x\n  && y', '3: "&&" is not an instruction'],
  ['FROM a\nRUN <<A\nx\nA\nRUN --mount=type=ssh y', '5: --mount=type=ssh is not supported'],
  ['FROM a\nRUN --network=host y', '2: RUN --network=host is not supported'],
  ['FROM a\nRUN --security=insecure y', '2: RUN --security is not supported'],
  ['FROM a\nRUN --mount=type=volume,target=/v y', '2: --mount: the type must be'],
  ['FROM a\nRUN --mount=type=cache y', '2: --mount needs a target'],
  ['FROM a\nRUN --mount=target=/a,uid=1 y', '2: --mount: type=bind has no option "uid"'],
  ['FROM a\nRUN --mount=target=/a,ro=maybe y', '2: --mount: ro must be true or false'],
  ['FROM a\nRUN --mount=target=/a,src=absent y', '2: /absent is not in the build context'],
  ['FROM a\nRUN --mount=type=cache,target=/a,mode=9 y', '2: --mount: mode must be octal'],
  ['FROM a\nRUN --mount=type=tmpfs,target=/a,size=big y', '2: --mount: size must be'],
  ['FROM a\nRUN --mount=type=secret y', '2: --mount: a secret needs an id or a target'],
  ['FROM a\nRUN <<EOF\nx\n EOF', '2: the here-document never ends'],
  ['FROM a\n\nONBUILD ONBUILD RUN x', '3: ONBUILD cannot follow ONBUILD'],
  ['FROM --platform=linux/arm64 a', '1: sandboxes are linux/amd64'],
  ['FROM $BASE', '1: the image name is empty'],
  ['FROM a b', '1: write FROM image'],
  ['FROM a AS x\nFROM a AS X', '2: there is a stage "X" already'],
  ['FROM a AS x\nCOPY --from=x a b', '2: this stage would need itself'],
  ['FROM a AS x\nCOPY nothing /\nFROM x', '2: nothing is not in the build context'],
  ['FROM a\nADD --parents a b', '2: ADD --parents is not supported'],
  ['FROM a\nCOPY --parents a/b c', '2: a/b is not in the build context'],
  ['FROM a\nCOPY --exclude=[z-a] . c', '2: "[z-a]" is not a valid pattern'],
  ['FROM a\nCOPY --from a b c', '2: --from needs a value'],
  ['FROM a\nCOPY --chmod=+x Dockerfile b', '2: --chmod must be octal'],
  ['FROM a\nCOPY a', '2: COPY needs a source and then a destination'],
  ['FROM a\nENV A=1 2', '2: "2" is not name=value'],
  ['FROM a\nENV A="1', '2: a " is never closed'],
  ['FROM a\nENV A="${B:?say which}"', '2: B is needed (say which)'],
  ['FROM a\nWORKDIR', '2: WORKDIR has no arguments'],
  ['# syntax=example/other\nFROM a', '1: the syntax example/other is not supported'],
  [Buffer.from('# caf\xe9\nFROM a\nENV A=caf\xe9', 'latin1'), '3: this is not UTF-8'],
])('%j is refused at line %s', async (text, message) => {
  await expect(plan(text)).rejects.toThrow(`Dockerfile:${message}`);
});

test('CRLF, a byte-order mark, UTF-16 and lower case give the same build', async () => {
  const text =
    '# syntax=docker/dockerfile:1\nFROM a AS x\nENV A=é \\\n B=2\nRUN <<EOF\necho $A\nEOF\nCOPY <<F /f\n$B\nF\nCMD ["x"]\n';
  const crlf = text.replaceAll('\n', '\r\n');
  const lower = text.replace(/^(FROM|ENV|RUN|COPY|CMD)| AS /gm, (word) => word.toLowerCase());
  const built = async (source) => JSON.stringify(await plan(source));
  for (const variant of [crlf, `\uFEFF${crlf}`, Buffer.from(`\uFEFF${crlf}`, 'utf16le'), lower, text.trimEnd()]) {
    expect(await built(variant)).toBe(await built(text));
  }
});

test('any text is parsed, or refused with its line', () => {
  const pieces = 'FROM RUN COPY ENV ARG <<A <<- A \\ ` " \' # = ${ } [ ] -- escape x'.split(' ');
  const texts = fc.array(fc.constantFrom(...pieces, ' ', ' ', '\n', '\n', '\t'), { maxLength: 40, size: 'max' });
  const check = (parts) => {
    try {
      parseDockerfile(`FROM a\nRUN ${parts.join('')}`, 'Dockerfile');
    } catch (error) {
      expect(error).toBeInstanceOf(AenvError);
      expect([error.kind, error.message]).toEqual(['invalid', expect.stringMatching(/^Dockerfile:\d+: /)]);
    }
  };
  return fc.assert(fc.property(texts, check), { seed: 1, numRuns: 2_000 });
});
