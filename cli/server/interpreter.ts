import { INTERPRETER_PORT } from '../../domain/guest.ts';
import { ensureInterpreterLayers, INTERPRETER_START } from '../../host/setup/interpreter.ts';
import { type AssembledOptions, buildAssembled } from './assembled.ts';

export const buildInterpreter = (options: AssembledOptions): Promise<void> =>
  buildAssembled(ensureInterpreterLayers, { startCmd: INTERPRETER_START }, { ...options, probe: INTERPRETER_PORT });
