// What the declarations of the client commands share.
import { InvalidArgumentError, Option } from 'commander';
import type { Api } from '../api.ts';
import { wholeNumber } from '../resources.ts';

/** An action that calls a module's function with the server, and then the command's arguments and options. */
export const calling =
  <Name extends string>(load: () => Promise<Record<Name, (api: Api, ...args: never[]) => Promise<void>>>, name: Name) =>
  async (...args: unknown[]): Promise<void> => {
    const [module, { Api }] = await Promise.all([load(), import('../api.ts')]);
    await module[name](await Api.of(process.env), ...(args.slice(0, -1) as never[]));
  };

export const output = (): Option =>
  new Option('-o, --output <format>', 'by default a table on a terminal, and JSON elsewhere').choices([
    'table',
    'json',
  ]);

export const seconds = (description: string): Option =>
  new Option('--timeout <seconds>', description).argParser(wholeNumber(1));

export const wait = (): Option => new Option('--wait', 'wait until it is durable, and so survives its node');

export const metadata = (description: string): Option =>
  new Option('--metadata <key=value>', `${description}; repeatable`).argParser(
    (text, given: string[][] | undefined) => {
      const pairs = given ?? [];
      const [, key, value] = /^([^=]+)=(.*)$/s.exec(text) ?? [];
      if (key === undefined || value === undefined) throw new InvalidArgumentError('Write it as key=value.');
      if (pairs.some(([known]) => known === key)) throw new InvalidArgumentError('Give each key once.');
      return [...pairs, [key, value]];
    },
  );
