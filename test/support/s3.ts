// A real S3 server: SeaweedFS, with one bucket.
import { spawn } from 'node:child_process';
import { randomInt, randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { closeSync, mkdtempSync, openSync, readFileSync, rmSync } from 'node:fs';
import { createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  CreateBucketCommand,
  DeleteObjectCommand,
  ListObjectsV2Command,
  PutObjectCommand,
  S3Client,
} from '@aws-sdk/client-s3';
import { s3Program } from './toolchain.ts';

export const S3_BUCKET = 'aenv-test';

/** For `describe.skipIf`: why `TestS3` cannot start on this machine, if it cannot. */
export const S3_MISSING = (await s3Program()) ? undefined : 'needs SeaweedFS: put `weed` or `micromamba` on PATH';

/** Keys of our own, so that the AWS SDK looks for none elsewhere. */
export const S3_LOGIN = {
  AWS_ACCESS_KEY_ID: 'tester',
  AWS_SECRET_ACCESS_KEY: 'secret',
  AWS_SESSION_TOKEN: '',
  AWS_PROFILE: '',
  AWS_CONFIG_FILE: '/dev/null',
  AWS_SHARED_CREDENTIALS_FILE: '/dev/null',
  AWS_REGION: 'us-east-1',
  AWS_EC2_METADATA_DISABLED: 'true',
};

const PORT_FLAGS = ['s3', 'master', 'volume', 'filer'].flatMap((part) => [`${part}.port`, `${part}.port.grpc`]);

/** Free ports in a row. They lie below those that the kernel hands out, so nothing takes them during a stop. */
async function firstOfFreePorts(ip) {
  for (;;) {
    const first = randomInt(20_000, 30_000);
    const servers = PORT_FLAGS.map((_, index) => createServer().listen(first + index, ip));
    const results = await Promise.allSettled(servers.map((server) => once(server, 'listening')));
    await Promise.all(servers.map((server) => new Promise((resolve) => server.close(resolve))));
    const failure = results.find(({ status }) => status === 'rejected')?.reason;
    if (!failure) return first;
    if (failure.code !== 'EADDRINUSE') throw failure;
  }
}

export class TestS3 {
  folder = mkdtempSync(join(tmpdir(), 'aenv-s3-'));

  static async start({ ip = '127.0.0.1' } = {}) {
    const s3 = new TestS3();
    try {
      if (S3_MISSING) throw new Error(`This test ${S3_MISSING}.`);
      s3.ip = ip;
      s3.port = await firstOfFreePorts(ip);
      s3.endpoint = `http://${ip}:${s3.port}`;
      /** The variables that point aenv at this server. */
      s3.env = { ...S3_LOGIN, AENV_STORE: `s3://${S3_BUCKET}/store`, AENV_S3_ENDPOINT: s3.endpoint };
      s3.client = new S3Client({
        endpoint: s3.endpoint,
        forcePathStyle: true,
        region: S3_LOGIN.AWS_REGION,
        credentials: { accessKeyId: S3_LOGIN.AWS_ACCESS_KEY_ID, secretAccessKey: S3_LOGIN.AWS_SECRET_ACCESS_KEY },
        maxAttempts: 1,
      });
      await s3.start();
    } catch (error) {
      await s3.destroy();
      throw error;
    }
    return s3;
  }

  /** With the same data and port. Reads work after 3 s; this returns once writes do, after about 16 s. */
  async start() {
    const flags = {
      dir: this.folder,
      ip: this.ip,
      ...Object.fromEntries(PORT_FLAGS.map((flag, index) => [flag, this.port + index])),
      's3.port.iceberg': 0,
      's3.localSocket': join(this.folder, 's3.sock'),
      'filer.localSocket': join(this.folder, 'filer.sock'),
      'master.telemetry': false,
      'master.peers': 'none', // Skips the election.
      'master.volumeSizeLimitMB': 256,
      'volume.max': 100,
    };
    const args = ['server', '-s3', ...Object.entries(flags).map(([flag, value]) => `-${flag}=${value}`)];
    const log = openSync(join(this.folder, 'log'), 'a');
    const options = { cwd: this.folder, env: { ...S3_LOGIN, HOME: this.folder }, stdio: ['ignore', log, log] };
    this.process = spawn('setpriv', ['--pdeathsig', 'KILL', await s3Program(), ...args], options);
    this.exited = once(this.process, 'exit');
    closeSync(log);
    await this.#untilWritable();
  }

  /** How many keys in aenv's store begin so. */
  async count(key) {
    const { KeyCount } = await this.client.send(
      new ListObjectsV2Command({ Bucket: S3_BUCKET, Prefix: `store/${key}` }),
    );
    return KeyCount;
  }

  /** At once, as in an outage. What was written stays. */
  async stop() {
    this.process?.kill('SIGKILL');
    await this.exited;
    // SeaweedFS gives these no flag.
    PORT_FLAGS.forEach((flag, index) => {
      rmSync(`/tmp/seaweedfs-${flag.split('.')[0]}-grpc-${this.port + index}.sock`, { force: true });
    });
  }

  async destroy() {
    await this.stop();
    this.client?.destroy();
    rmSync(this.folder, { recursive: true, force: true });
  }

  async #untilWritable() {
    const deadline = Date.now() + 90_000;
    const send = (command) => this.client.send(command, { abortSignal: AbortSignal.timeout(2000) });
    for (;;) {
      const object = { Bucket: S3_BUCKET, Key: `ready-${randomUUID()}` };
      try {
        if (!this.hasBucket) {
          await send(new CreateBucketCommand({ Bucket: S3_BUCKET })).catch((error) => {
            if (!error.name.startsWith('BucketAlready')) throw error;
          });
          this.hasBucket = true;
        }
        // The first write makes a volume, and from then on the master takes no more until it is 15 s old.
        for (const Body of ['first', 'second']) await send(new PutObjectCommand({ ...object, Body }));
        await send(new DeleteObjectCommand(object));
        return;
      } catch (cause) {
        if (this.process.exitCode !== null || Date.now() > deadline) {
          const log = readFileSync(join(this.folder, 'log'), 'utf8').slice(-3000);
          throw new Error(`SeaweedFS did not start:\n${log}`, { cause });
        }
        await sleep(100);
      }
    }
  }
}
