// Tells a client that its step was cut off, in the terms of its call. A broken connection would read as a sandbox's end.
import type { IncomingMessage, ServerResponse } from 'node:http';
import { encodeEnvelope } from '@connectrpc/connect/protocol';
import { endStreamFlag } from '@connectrpc/connect/protocol-connect';
import { errorLine } from '../../domain/guest.ts';
import { STEP_INTERRUPTED } from '../../domain/timeline/steps.ts';
import { sendJson } from '../../util/http.ts';

const ENVELOPE_HEADER_BYTES = 5;
const LINE_END = 0x0a;
const STREAM_TYPE = 'application/connect+';

const streamEnd = (): Uint8Array =>
  encodeEnvelope(
    endStreamFlag,
    Buffer.from(JSON.stringify({ error: { code: 'internal', message: STEP_INTERRUPTED } })),
  );

/** For a call that has had no answer. It is no 502 or 503, which clients take as leave to send it again. */
export function answerInterrupted(req: IncomingMessage, path: string, res: ServerResponse): void {
  const type = req.headers['content-type'] ?? '';
  // A stream's client reads no error but the one in its last message.
  if (type.startsWith(STREAM_TYPE)) return void res.writeHead(200, { 'content-type': type }).end(streamEnd());
  const isRpc = /^\/(process|filesystem)\./.test(path);
  sendJson(res, 500, { code: isRpc ? 'internal' : 500, message: STEP_INTERRUPTED });
}

function followEnvelopes(answer: IncomingMessage): () => boolean {
  let [header, payloadLeft] = [Buffer.alloc(0), 0];
  answer.on('data', (chunk: Buffer) => {
    for (let at = 0; at < chunk.length;) {
      const part = chunk.subarray(at, at + (payloadLeft || ENVELOPE_HEADER_BYTES - header.length));
      at += part.length;
      if (payloadLeft > 0) payloadLeft -= part.length;
      else header = Buffer.concat([header, part]);
      if (header.length === ENVELOPE_HEADER_BYTES) [header, payloadLeft] = [Buffer.alloc(0), header.readUInt32BE(1)];
    }
  });
  return () => header.length === 0 && payloadLeft === 0;
}

/** Follows a stream that is being piped. The result gives what would end it in good order now, if anything would. */
export function followStream(answer: IncomingMessage): () => Uint8Array | string | undefined {
  const type = answer.headers['content-type'] ?? '';
  if (type.startsWith(STREAM_TYPE)) {
    const isBetweenMessages = followEnvelopes(answer);
    return () => (isBetweenMessages() ? streamEnd() : undefined);
  }
  let isBetweenLines = type === 'application/x-ndjson';
  if (isBetweenLines) answer.on('data', (chunk: Buffer) => (isBetweenLines = chunk.at(-1) === LINE_END));
  return () => (isBetweenLines ? errorLine('Interrupted', STEP_INTERRUPTED) : undefined);
}
