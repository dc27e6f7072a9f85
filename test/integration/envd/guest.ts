// What the agent does for the host beyond E2B's protocol, and how it bears a guest's abuse.
import { once } from 'node:events';
import { buffer, text } from 'node:stream/consumers';
import { TimeoutError } from 'e2b';
import { expect, test } from 'vitest';
import { AGENT_PORT, GUEST_NETWORK } from '../../../domain/guest.ts';
import { type EnvdRig, EVENTUALLY, MEMORY_MIB } from './rig.ts';

export function guestTests(rig: EnvdRig): void {
  test('the guest has the mounts, devices and names of a container', async () => {
    const mounts = await rig.sdk.files.read('/etc/mtab');
    for (const path of ['/proc', '/sys', '/dev', '/dev/pts', '/dev/shm', '/dev/mqueue', '/sys/fs/cgroup']) {
      expect(mounts).toContain(` ${path} `);
    }
    const devices = 'null zero full random urandom tty ptmx shm stdout stderr fd/1';
    const script = `for f in ${devices}; do [ -w /dev/$f ] || echo "no $f"; done; printenv HOSTNAME; umask
      getent ahostsv4 localhost | head -1; hostname -i; cat /etc/hostname /etc/resolv.conf; ls /proc/self/fd`;
    const { name } = rig.guest;
    expect((await rig.run(script)).split(/\s+/).join(' ')).toBe(
      `${name} 0022 127.0.0.1 STREAM localhost 127.0.1.1 ${name} nameserver ${GUEST_NETWORK.gateway} 0 1 2 3`,
    );
  });

  test("an image's PATH survives the login shell, and a command's PATH beats it", async () => {
    rig.sandbox.env = { PATH: '/opt/x/bin:/usr/bin:/bin' };
    expect(await rig.run('echo $PATH $AENV_PATH')).toBe('/opt/x/bin:/usr/bin:/bin');
    expect(await rig.run('echo $PATH', { user: 'root', envs: { PATH: '/mine:/usr/bin' } })).toBe('/mine:/usr/bin');
  });

  test('the agent says nothing to a caller inside the guest', async () => {
    const probe = `exec 3<>/dev/tcp/$1/${AGENT_PORT} && printf 'aenv\\0\\0\\0\\1' >&3; head -c 4 <&3`;
    for (const address of [GUEST_NETWORK.address, '127.0.0.1']) {
      expect(await rig.run(`(set -- ${address}; ${probe}) 2>/dev/null; echo over`, { user: 'root' })).toBe('over');
    }
    await expect(rig.guest.agent.connectPort(AGENT_PORT)).rejects.toMatchObject({ code: 'refused' });
  });

  test('signals from root do not end the agent', async () => {
    await rig.sh('for signal in KILL TERM INT SEGV ABRT STOP; do kill -s $signal 1; done');
    expect(await rig.sh('cat /proc/1/cmdline')).not.toContain('restarted');
  });

  test('a port on loopback is reached, and each direction ends by itself', async () => {
    const { agent } = rig.guest;
    await expect(agent.connectPort(80)).rejects.toMatchObject({ code: 'refused' });
    const server = `use Socket; $| = 1; socket(S, PF_INET, SOCK_STREAM, 0); bind(S, sockaddr_in(80, INADDR_LOOPBACK)) or die;
      listen(S, 1); print "ready"; accept(C, S); local $/; print C uc <C>; close C`;
    const process = await agent.processes.start({ command: 'perl', args: ['-e', server], user: 'user' });
    const ready = Promise.withResolvers<unknown>();
    const exit = process.wait(ready.resolve);
    expect(String(await ready.promise)).toBe('ready');
    const socket = await agent.connectPort(80);
    await once(socket.end('ab'.repeat(300_000)), 'finish');
    expect(await text(socket)).toBe('AB'.repeat(300_000));
    expect((await exit).code).toBe(0);
  });

  test('a tree goes out as a tar and comes back with its modes, owners and links', async () => {
    const { agent } = rig.guest;
    await rig.sh(`mkdir -p /packed/sub; cd /packed; head -c 300000 /dev/urandom >sub/${'long'.repeat(40)}; echo x >tool
      chown 7:8 tool; chmod 4750 tool; ln tool hard; ln -s tool soft; mkfifo pipe`);
    const tar = await buffer(await agent.createTar({ path: '/packed' }));
    await agent.extractTar({ path: '/unpacked', tar: [tar] });
    const describe = (path: string) =>
      rig.sh(`cd ${path}; find . -mindepth 1 -printf '%p %M %U:%G %n %l %Ts\n' | sort; cksum sub/*`);
    expect(await describe('/unpacked')).toBe(await describe('/packed'));

    await agent.extractTar({ path: '/owned', tar: [tar], owner: 'user', mode: 0o700 });
    expect(await rig.sdk.files.getInfo('/owned/tool')).toMatchObject({ owner: 'user', mode: 0o700 });
    const cut = agent.extractTar({ path: '/cut', tar: [tar.subarray(0, 100_000)] });
    await expect(cut).rejects.toThrow('damaged');
    await expect(agent.createTar({ path: '/missing' })).rejects.toMatchObject({ code: 'not-found' });
  });

  test('a frozen disk holds writes, but not reads, until the thaw', async () => {
    const { agent } = rig.guest;
    await agent.freeze();
    await agent.freeze();
    const written = rig.sdk.files.write('/frozen', 'x');
    await agent.metrics();
    expect(await rig.sdk.files.exists('/frozen')).toBe(false);
    await agent.thaw();
    await written;
    await agent.thaw();
    await agent.dropCaches();
    expect(await rig.sdk.files.read('/frozen')).toBe('x');
  });
}

export function abuseTests(rig: EnvdRig): void {
  const stillWorks = async () => {
    expect(await rig.run('echo alive')).toBe('alive');
  };

  test('a command that takes twice the memory is told so', async () => {
    const hog = `perl -e 'push @held, "x" x 2**20 for 1..${2 * MEMORY_MIB}'`;
    await expect(rig.run(hog)).rejects.toThrow('the sandbox ran out of memory');
    await stillWorks();
  });

  test('a command that fills the disk fails', async () => {
    const fill = 'fallocate -l 100G /tmp/filler; cat /dev/zero >/tmp/rest';
    const stderr = expect.stringContaining('write error: No space left') as string;
    await expect(rig.run(fill)).rejects.toMatchObject({ exitCode: 1, stderr });
    await stillWorks();
    await rig.sh('rm /tmp/filler /tmp/rest');
  });

  test('the host can give a command another limit on its processes', async () => {
    const three = { command: 'perl', args: ['-e', 'fork and fork; sleep'], maxTasks: 2 };
    expect(await rig.guest.agent.run(three)).toEqual({ exitCode: 137, cause: 'too-many-processes' });
  });

  test('a fork bomb is ended', async () => {
    await expect(rig.run("perl -e 'fork while 1'", { timeoutMs: 0 })).rejects.toThrow('it started too many processes');
    await stillWorks();
    await expect.poll(() => rig.sh('pgrep -c perl || true'), EVENTUALLY).toBe('0');
  });

  test('a fork bomb that a command leaves behind is ended too', async () => {
    const bomb = { command: 'bash', args: ['-c', ':(){ :|:& };:'], user: 'user', maxTasks: 60 };
    await rig.guest.agent.run(bomb);
    await expect.poll(() => rig.sh('pgrep -c bash || true'), EVENTUALLY).toBe('0');
    await stillWorks();
  });

  test('an agent that crashes comes back', async () => {
    // rt_sigqueueinfo: a SIGABRT that seems to come from the agent itself, as a panic's does.
    const crash = `$info = pack("i4 i x108", 6, 0, -1, 0, 1); syscall(129, 1, 6, $info); sleep 60`;
    await expect(rig.run(`perl -e '${crash}'`, { user: 'root' })).rejects.toThrow(TimeoutError);
    expect(await rig.sh('cat /proc/1/cmdline')).toContain('restarted');
    // A call that follows at once must not reach the listener of the agent that is ending.
    for (let round = 0; round < 10; round++) {
      await expect(rig.sh(`perl -e '${crash}'`)).rejects.toThrow('connection to the sandbox was lost');
      expect(await rig.sh('echo back')).toBe('back');
    }
    await stillWorks();
  });

  test('when the machine dies, a command fails and the client learns why', async () => {
    const command = await rig.sdk.commands.run('sleep 907', { background: true });
    void rig.guest.machine.exited.then(() => {
      rig.withdraw();
    });
    process.kill(rig.guest.machine.pid, 'SIGKILL');
    await expect(command.wait()).rejects.toThrow(TimeoutError);
    await expect(command.wait()).rejects.toThrow(/killed|not running/);
    expect(await rig.sdk.isRunning()).toBe(false);
  });
}
