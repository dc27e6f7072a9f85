import type { IncomingMessage } from 'node:http';
import { AenvError } from '../domain/errors.ts';
import { ENVD_PORT } from '../domain/guest.ts';
import { ACCESS_TOKEN_HEADER, isPrivate, TRAFFIC_TOKEN_HEADER } from '../domain/network.ts';
import type { Sandbox, SandboxFacts } from '../domain/sandbox.ts';
import { type ClusterSecret, secretsMatch } from '../domain/secrets.ts';
import { signatureHasExpired, signatureMatches } from '../domain/signed-url.ts';
import { SingleFlight } from '../domain/single-flight.ts';
import { failureOf } from '../temporal/failures.ts';
import { resumeUpdate } from '../workflows/sandbox/messages.ts';
import type { Sandboxes } from './sandboxes.ts';
import type { Target } from './target.ts';

/** Resumes a paused sandbox for a request, if the sandbox asked for that and the request would be let in. */
export class AutoResume {
  readonly #sandboxes: Sandboxes;
  readonly #secret: ClusterSecret;
  readonly #reads = new SingleFlight<Sandbox | undefined>();
  readonly #resumes = new SingleFlight<unknown>();

  constructor(sandboxes: Sandboxes, secret: ClusterSecret) {
    this.#sandboxes = sandboxes;
    this.#secret = secret;
  }

  /** Answers once the sandbox runs, or with false if it stays as it is. */
  async wake(req: IncomingMessage, id: string, target: Target): Promise<boolean> {
    // The SDKs ask this whenever a stream breaks, so it would undo each pause at once.
    if (Number(target.port) === ENVD_PORT && target.path.split('?')[0] === '/health') return false;
    const sandbox = await this.#reads.run(id, () => this.#sandboxes.find(id));
    const timeoutSeconds = sandbox?.facts.autoResumeSeconds;
    // Without its memory, nothing in it would be listening.
    if (!sandbox || timeoutSeconds === undefined || sandbox.status.keptMemory === false) return false;
    if (!this.#mayEnter(req, target, sandbox.facts)) return false;
    try {
      await this.#resumes.run(id, () => this.#sandboxes.sendStarting(id, resumeUpdate, { timeoutSeconds }));
      return true;
    } catch (error) {
      const failure = failureOf(error);
      if (failure instanceof AenvError && failure.kind === 'not-found') return false;
      throw failure;
    }
  }

  #mayEnter(
    { headers, method }: IncomingMessage,
    { port, path }: Target,
    { id, unsecured, ingress }: SandboxFacts,
  ): boolean {
    const brings = (header: string, token: string): boolean => secretsMatch(String(headers[header] ?? ''), token);
    if (Number(port) !== ENVD_PORT)
      return !isPrivate(ingress) || brings(TRAFFIC_TOKEN_HEADER, this.#secret.trafficToken(id));
    const token = this.#secret.accessToken(id);
    if (unsecured === true || brings(ACCESS_TOKEN_HEADER, token)) return true;
    return signatureMatches(path, method, token) && !signatureHasExpired(path);
  }
}
