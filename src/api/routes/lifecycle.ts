import { Router } from 'express';
import { AenvError } from '../../domain/errors.ts';
import { DEFAULT_TIMEOUT_SECONDS } from '../../domain/sandbox.ts';
import {
  extendTimeoutUpdate,
  pauseUpdate,
  type Reply,
  resumeUpdate,
  setTimeoutUpdate,
} from '../../workflows/sandbox/messages.ts';
import { parse, unsupported } from '../errors.ts';
import type { Services } from '../services.ts';
import { LEGACY_TIMEOUT_SECONDS, refuseResize } from './create.ts';
import { ConnectBody, PauseBody, RefreshBody, ResumeBody, TimeoutBody } from './sandbox-schemas.ts';

/** The routes that change one sandbox. */
export function lifecycleRoutes({ sandboxes, views }: Services): Router {
  async function resume(id: string, body: unknown): Promise<Reply> {
    const { timeout, memory, ...size } = parse(ConnectBody, body);
    if (size.cpuCount ?? size.memoryMB) refuseResize(size, (await sandboxes.get(id)).facts.resources);
    const timeoutSeconds = timeout ?? DEFAULT_TIMEOUT_SECONDS;
    return sandboxes.sendStarting(id, resumeUpdate, { timeoutSeconds, memory: memory ?? undefined });
  }

  return Router()
    .post('{/v2}/sandboxes/:id/connect', async (req, res) => {
      const reply = await resume(req.params.id, req.body);
      res.status(reply.changed ? 201 : 200).json(views.connection(reply));
    })
    .post('/sandboxes/:id/resume', async (req, res) => {
      const { id } = req.params;
      const { autoPause } = parse(ResumeBody, req.body);
      const sandbox = await sandboxes.get(id);
      if (sandbox.status.state !== 'paused') throw new AenvError('conflict', `Sandbox ${id} is already running.`);
      const pauses = sandbox.facts.onTimeout !== 'kill';
      if ((autoPause ?? pauses) !== pauses) throw unsupported('Changing autoPause at a resume');
      res.status(201).json(views.connection(await resume(id, req.body)));
    })
    .post('/sandboxes/:id/pause', async (req, res) => {
      const { id } = req.params;
      const { memory, requireHealthyGuest } = parse(PauseBody, req.body);
      if (requireHealthyGuest) throw unsupported('requireHealthyGuest');
      const { changed } = await sandboxes.send(id, pauseUpdate, { memory: memory ?? undefined });
      if (!changed) throw new AenvError('conflict', `Sandbox ${id} is already paused.`);
      res.sendStatus(204);
    })
    .post('/sandboxes/:id/timeout', async (req, res) => {
      const { timeout } = parse(TimeoutBody, req.body);
      await sandboxes.send(req.params.id, setTimeoutUpdate, { timeoutSeconds: timeout });
      res.sendStatus(204);
    })
    .post('/sandboxes/:id/refreshes', async (req, res) => {
      const { duration } = parse(RefreshBody, req.body);
      await sandboxes.send(req.params.id, extendTimeoutUpdate, { timeoutSeconds: duration ?? LEGACY_TIMEOUT_SECONDS });
      res.sendStatus(204);
    })
    .delete('/sandboxes/:id', async (req, res) => {
      await sandboxes.kill(req.params.id);
      res.sendStatus(204);
    });
}
