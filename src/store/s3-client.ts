import { S3Client } from '@aws-sdk/client-s3';

export interface S3ClientOptions {
  /** Of a server other than AWS's. */
  endpoint?: string;
  /** How long a connection may stay silent before the attempt is given up. @default 30 s */
  silenceMs?: number;
}

/** Other servers ignore the region, and AWS redirects from this one to the bucket's. */
const FALLBACK_REGION = 'us-east-1';
const MAX_SOCKETS = 256;

/** Credentials, the region and the number of attempts come from AWS's usual variables and files. */
export async function createS3Client({ endpoint, silenceMs = 30_000 }: S3ClientOptions): Promise<S3Client> {
  const agent = { maxSockets: MAX_SOCKETS };
  return new S3Client({
    region: await new S3Client().config.region().catch(() => FALLBACK_REGION),
    endpoint,
    forcePathStyle: endpoint !== undefined,
    followRegionRedirects: endpoint === undefined,
    requestHandler: { connectionTimeout: silenceMs, socketTimeout: silenceMs, httpAgent: agent, httpsAgent: agent },
  });
}
