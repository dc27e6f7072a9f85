import { expect, test } from 'vitest';
import { healthRoutes } from '../../api/routes/health.ts';

test('an API server that knows no host yet names a database and a store that hang, and does not wait for them', async () => {
  const hang = () => new Promise(() => undefined);
  const client = { withDeadline: (_, call) => call(), workflowService: { getSystemInfo: async () => ({}) } };
  const [health] = healthRoutes({ client, database: { ping: hang }, store: { get: hang }, fleet: { live: hang } });
  await expect(
    health.serve({ query: {}, body: {} }, { status: () => undefined }, async () => undefined),
  ).rejects.toMatchObject({
    kind: 'unavailable',
    message: 'The database does not answer. The store cannot be read. No host is known.',
  });
});
