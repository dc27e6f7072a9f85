import { setTimeout as sleep } from 'node:timers/promises';
import { AenvError } from '../../domain/errors.ts';
import { ENVD_PORT, INTERPRETER_PORT } from '../../domain/guest.ts';
import { HOST_HEADERS, notRunningBody } from '../../domain/hosts/host.ts';
import { isId } from '../../domain/names.ts';
import type { Sandbox } from '../../domain/sandbox.ts';
import type { ClusterSecret } from '../../domain/secrets.ts';
import { type Channel, hostUnreachable } from '../../fleet/channel/index.ts';
import { isHealthCheck, refusalOf, type SandboxRequest, tokensOf, turnAway } from '../../fleet/relay/access.ts';
import {
  type HeaderFilter,
  relayAnswer,
  type Relayed,
  relayUpgrade,
  requestHeaders,
  tieToClient,
} from '../../fleet/relay/index.ts';
import { sendJson } from '../../util/http.ts';
import type { Keyring } from '../http/keyring.ts';
import { answerInterrupted, followStream } from './interruptions.ts';
import { type Located, type Locator, Recovering } from './locator.ts';
import { confined, refuseServiceWorker } from './shared-origin.ts';
import { ROUTING_HEADERS, type Target } from './target.ts';

/** A request waits this long for a worker that is restarting. */
const HOLD_MS = 20_000;
const RETRY_MS = 250;
/** A host that has vanished leaves its connections open. */
const TAKE_TIMEOUT_MS = 10_000;

/** After the last two, the host has seen nothing of the body, so the request can be sent again. */
type Outcome = 'taken' | 'absent' | 'unreachable';

export interface SandboxProxyOptions {
  locator: Locator;
  channel: Channel;
  keyring: Keyring;
  secret: ClusterSecret;
}

function resumesFor({ facts, status }: Sandbox, request: SandboxRequest, port: number): boolean {
  // The SDKs check the health whenever a stream breaks, which would undo each pause at once.
  if (port === ENVD_PORT && isHealthCheck(request)) return false;
  // Without its memory, nothing in it would be listening.
  return facts.autoResumeSeconds !== undefined && status.keptMemory !== false;
}

/** Passes sandbox traffic to the host that runs the sandbox, without buffering in either direction. */
export class SandboxProxy {
  readonly #options: SandboxProxyOptions;

  constructor(options: SandboxProxyOptions) {
    this.#options = options;
  }

  async handle(relayed: Relayed, target: Target): Promise<void> {
    const { port, path } = target;
    if (!/^\d{1,5}$/.test(port) || Number(port) < 1 || Number(port) > 65_535) {
      throw new AenvError('invalid', 'E2b-Sandbox-Port: must be a port from 1 to 65535');
    }
    if (!target.hasOwnOrigin && refuseServiceWorker(relayed.req, relayed.res)) return;
    const { method = '', socket } = relayed.req;
    const id = target.id ?? (await this.#options.locator.signerOf(path, method, () => !socket.destroyed));
    if (id === undefined) throw new AenvError('unauthenticated', 'invalid signature, or its sandbox is not running');
    if (!isId(id) || !(await this.#deliverOnceRecovered(relayed, id, target)))
      sendJson(relayed.res, 502, notRunningBody(id));
  }

  async #deliverOnceRecovered(relayed: Relayed, id: string, target: Target): Promise<boolean> {
    for (const deadline = Date.now() + HOLD_MS; ; await sleep(RETRY_MS)) {
      try {
        return await this.#deliver(relayed, id, target);
      } catch (error) {
        if (!(error instanceof Recovering) || Date.now() > deadline || relayed.res.destroyed) throw error;
      }
    }
  }

  /** False if the sandbox does not run. */
  async #deliver(relayed: Relayed, id: string, target: Target): Promise<boolean> {
    const { locator, secret } = this.#options;
    const { headers, method } = relayed.req;
    const [request, port] = [{ headers, method, url: target.path }, Number(target.port)];
    const guess = await locator.guess(id);
    if (guess && (await this.#forward(relayed, guess, target)) === 'taken') return true;
    let deadline = Date.now() + HOLD_MS;
    for (let absences = 0, outcome: Outcome | undefined; ;) {
      let located = await (outcome === 'absent' ? locator.settle(id) : locator.locate(id));
      while (located && 'dormant' in located) {
        const { facts, status } = located.dormant;
        const message = refusalOf(request, port, tokensOf(secret, facts));
        if (status.state === 'paused' && (message !== undefined || !resumesFor(located.dormant, request, port)))
          return false;
        if (message !== undefined) {
          turnAway(request, relayed.res, { sandboxId: id, port, message });
          return true;
        }
        located = await locator.wake(located);
        deadline = Date.now() + HOLD_MS;
      }
      if (!located) return false;
      outcome = await this.#forward(relayed, located, target);
      if (outcome === 'taken') return true;
      // Once, it may have begun to move just now. Twice, its machine has died and its workflow has yet to hear.
      if (outcome === 'absent' && ++absences === 2) {
        if (located.recovers) throw new Recovering(id);
        return false;
      }
      if (outcome === 'absent') continue;
      if (Date.now() > deadline) throw hostUnreachable(located.host.name);
      await sleep(RETRY_MS);
    }
  }

  /** With any other value, the headers that may hold an API key are those of the guest's application. */
  readonly #withheld: HeaderFilter = (name, value) =>
    name === 'x-api-key' || name === 'authorization'
      ? this.#options.keyring.isOurs(value.replace(/^bearer +/i, ''))
      : ROUTING_HEADERS.includes(name);

  /** Once the host has taken the request, a break on either side destroys the other. */
  #forward(relayed: Relayed, { id, host }: Located, { port, path, hasOwnOrigin }: Target): Promise<Outcome> {
    const { req, res, socket } = relayed;
    if (res.destroyed) return Promise.resolve('taken');
    const routing = { [HOST_HEADERS.sandbox]: id, [HOST_HEADERS.port]: port, expect: '100-continue' };
    const headers = { ...requestHeaders(relayed, this.#withheld), ...routing };
    const upstream = this.#options.channel.request(host, { method: req.method, path, headers });
    const untie = tieToClient(relayed, upstream);
    const carriesSteps = !socket && (Number(port) === ENVD_PORT || Number(port) === INTERPRETER_PORT);
    /** The host breaks the connection when the sandbox ends or pauses, and the client must see just that. */
    const breakOff = async (explain: (() => void) | undefined): Promise<void> => {
      if (explain && !res.destroyed && (await this.#options.locator.wasInterrupted(id))) explain();
      else res.destroy();
    };

    return new Promise((resolve) => {
      let taken = false;
      const silence = setTimeout(() => giveBack('unreachable'), TAKE_TIMEOUT_MS);
      const giveBack = (outcome: Outcome): void => {
        clearTimeout(silence);
        untie();
        upstream.destroy();
        resolve(outcome);
      };
      upstream.once('continue', () => {
        clearTimeout(silence);
        taken = true;
        if (socket) upstream.end();
        else req.pipe(upstream);
        resolve('taken');
      });
      upstream.once('response', (answer) => {
        if (!taken) return giveBack(answer.headers[HOST_HEADERS.absent] ? 'absent' : 'unreachable');
        const onBreak = (): void => {
          const last = ending?.();
          void breakOff(last ? (): void => void res.end(last) : undefined);
        };
        relayAnswer(answer, res, { onBreak, amend: hasOwnOrigin ? undefined : (given) => confined(given, req) });
        const ending = carriesSteps ? followStream(answer) : undefined;
      });
      if (socket) {
        upstream.once('upgrade', (answer, tunnel, head) => {
          untie();
          relayUpgrade(answer, tunnel, head, socket);
        });
      }
      upstream.on('error', () => undefined);
      upstream.once('error', () => {
        if (!taken) giveBack('unreachable');
        else if (!res.headersSent)
          void breakOff(carriesSteps ? (): void => answerInterrupted(req, path, res) : undefined);
      });
    });
  }
}
