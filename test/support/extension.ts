import { startReceiver } from './receiver.ts';

/** An operator's extension. `answers[hook]` gives that hook's status and body, and a test may replace it. */
export async function startExtension(options) {
  const receiver = await startReceiver(options);
  const hookOf = ({ path }) => path.replace('/sandbox-hook/', '');
  const answers = { 'patch-params': ({ patch }) => [200, { customExtensionParams: patch }] };
  receiver.respond = async (res, request) => {
    const [status, body] = (await answers[hookOf(request)]?.(request.event)) ?? [200, ''];
    res.writeHead(status).end(typeof body === 'string' ? body : JSON.stringify(body));
  };
  return {
    url: receiver.url,
    stop: receiver.stop,
    answers,
    callsFor: (sandboxId) =>
      receiver.requests
        .filter(({ event }) => event.sandboxId === sandboxId)
        .map((request) => ({ hook: hookOf(request), ...request.event })),
  };
}
