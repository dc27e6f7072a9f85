import { setTimeout as sleep } from 'node:timers/promises';
import { AenvError } from '../../domain/errors.ts';
import { fleetRecord } from '../../store/fleet.ts';
import { within } from '../../temporal/deadline.ts';
import { shuffled } from '../../util/shuffled.ts';
import { SingleFlight } from '../../util/single-flight.ts';
import { type Route, route } from '../http/route.ts';
import type { Services } from '../services.ts';

const TIMEOUT_MS = 2_000;
/** One healthy host is enough, so more are called only if none of the first is. */
const SAMPLE = 3;
const MAX_ASKED = 16;

/** Gives `problem` unless `call` works in time. Its error stays out, because this route needs no key. */
const unless = (call: Promise<unknown>, problem: string): Promise<string | undefined> =>
  Promise.race([
    call.then(
      () => undefined,
      () => problem,
    ),
    sleep(TIMEOUT_MS, problem, { ref: false }),
  ]);

async function problemOfHosts({ fleet }: Services): Promise<string | undefined> {
  // While no host is known, the list waits for the database.
  const live = await Promise.race([fleet.live().catch(() => undefined), sleep(TIMEOUT_MS, undefined, { ref: false })]);
  if (!live) return 'No host is known.';
  const hosts = shuffled(live).sort((a, b) => Number(fleet.isSilent(a.name)) - Number(fleet.isSilent(b.name)));
  let problem: string | undefined;
  for (const batch of [hosts.slice(0, SAMPLE), hosts.slice(SAMPLE, MAX_ASKED)]) {
    const answers = await fleet.callEach(batch, (host) =>
      fleet.channel.call(host, 'health', {}, { timeoutMs: TIMEOUT_MS }),
    );
    if (answers.some(({ answer }) => answer && !answer.problem)) return undefined;
    problem ??= answers.find(({ answer }) => answer)?.answer?.problem;
  }
  return problem ?? (hosts.length > 0 ? 'No host answers.' : 'No host has joined the fleet yet.');
}

async function problemsOf(services: Services): Promise<string[]> {
  const { client, database, store } = services;
  const temporal = within(client, TIMEOUT_MS, () => client.workflowService.getSystemInfo({}));
  const problems = await Promise.all([
    unless(temporal, 'Temporal does not answer.'),
    unless(database.ping(), 'The database does not answer.'),
    unless(fleetRecord(store), 'The store cannot be read.'),
    problemOfHosts(services),
  ]);
  return problems.filter((problem) => problem !== undefined);
}

export function healthRoutes(services: Services): Route[] {
  // Callers need no key, so they share one check at a time.
  const checks = new SingleFlight<string[]>();
  return route(
    'GET /health',
    { summary: 'Succeeds while Temporal, the database, the store and a host are working', open: true },
    async () => {
      const problems = await checks.run('', () => problemsOf(services));
      if (problems.length > 0) throw new AenvError('unavailable', problems.join(' '));
    },
  );
}
