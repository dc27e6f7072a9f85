import { closeSync, existsSync, openSync, readFileSync } from 'node:fs';
import { AenvError } from '../domain/errors.ts';

export interface HostFacts {
  platform: string;
  arch: string;
  uid: number | undefined;
  exists: (path: string) => boolean;
}

const thisHost = (): HostFacts => ({
  platform: process.platform,
  arch: process.arch,
  uid: process.getuid?.(),
  exists: existsSync,
});

const DEVICE_MODULES = { '/dev/fuse': 'fuse', '/dev/net/tun': 'tun' };

/** Throws unless this machine can host sandboxes. */
export function checkHost(host: HostFacts = thisHost()): void {
  if (host.platform !== 'linux' || host.arch !== 'x64') {
    throw new AenvError(
      'unsupported',
      `The aenv server needs x86-64 Linux, not ${host.arch} ${host.platform}: run it on such a machine, and use the client commands from this one.`,
    );
  }
  if (host.uid !== 0) {
    throw new AenvError('unsupported', 'aenv needs root to set up and run machines: run this again with sudo.');
  }
  for (const [device, module] of Object.entries(DEVICE_MODULES)) {
    if (host.exists(device)) continue;
    throw new AenvError(
      'unsupported',
      `${device} is missing: run \`modprobe ${module}\`, or start this container with --privileged.`,
    );
  }
}

/** Some virtual machines have a /dev/kvm that opens and cannot run a guest; their CPU shows neither flag. */
export function offersKvm(): boolean {
  if (!/^flags\s*:.* (vmx|svm)( |$)/m.test(readFileSync('/proc/cpuinfo', 'utf8'))) return false;
  try {
    closeSync(openSync('/dev/kvm', 'r+'));
    return true;
  } catch {
    return false;
  }
}
