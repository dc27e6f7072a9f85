// Turns the credentials that come with a request into a registry login.
import { AenvError, messageOf } from '../../domain/errors.ts';
import type { RegistryCredentials } from '../../domain/image-credentials.ts';
import { quoted } from '../../domain/image-reference.ts';
import { decodeLogin, type Login } from './docker-config.ts';

const ECR_TIMEOUT_MS = 30_000;

type AwsCredentials = Extract<RegistryCredentials, { type: 'aws' }>;

async function ecrLogin(credentials: AwsCredentials, endpoint?: string): Promise<Login> {
  // Loaded here because it is large, and most servers never need it.
  const { ECRClient, ECRServiceException, GetAuthorizationTokenCommand } = await import('@aws-sdk/client-ecr');
  const client = new ECRClient({
    endpoint,
    region: credentials.awsRegion,
    credentials: { accessKeyId: credentials.awsAccessKeyId, secretAccessKey: credentials.awsSecretAccessKey },
    defaultsMode: 'standard',
    maxAttempts: 1, // The pull has its own retries.
  });
  try {
    const abortSignal = AbortSignal.timeout(ECR_TIMEOUT_MS);
    const { authorizationData } = await client.send(new GetAuthorizationTokenCommand({}), { abortSignal });
    return decodeLogin(authorizationData?.[0]?.authorizationToken ?? '');
  } catch (error) {
    const status = error instanceof ECRServiceException ? (error.$metadata.httpStatusCode ?? 500) : 500;
    const name = error instanceof Error ? error.name : '';
    if (status < 500 && status !== 429 && !name.startsWith('Throttling')) {
      const remedy = 'check the keys, and that they may call ecr:GetAuthorizationToken';
      throw new AenvError('invalid', `AWS refused the registry credentials with ${quoted(name)}; ${remedy}.`);
    }
    const message = `ECR in ${credentials.awsRegion} failed with ${quoted(messageOf(error))}; check the region.`;
    throw new AenvError('unavailable', message);
  } finally {
    client.destroy();
  }
}

export async function loginOf(credentials: RegistryCredentials, ecrEndpoint?: string): Promise<Login> {
  switch (credentials.type) {
    case 'registry':
      return { username: credentials.username, password: credentials.password };
    case 'gcp':
      return { username: '_json_key', password: credentials.serviceAccountJson };
    case 'aws':
      return ecrLogin(credentials, ecrEndpoint);
  }
}
