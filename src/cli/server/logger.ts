import { type Logger, pino } from 'pino';
import pretty from 'pino-pretty';
import type { Settings } from '../../domain/settings.ts';

/** Lines for people on a terminal, and JSON elsewhere. */
export function createLogger({ logLevel }: Settings): Logger {
  const options = { level: logLevel, base: undefined };
  const output = process.stderr.isTTY
    ? pretty({ destination: 2, sync: true, translateTime: 'SYS:HH:MM:ss', singleLine: true })
    : pino.destination({ dest: 2, sync: true });
  // A terminal that has closed must not end the server in the middle of pausing its sandboxes.
  output.on('error', () => undefined);
  return pino(options, output);
}
