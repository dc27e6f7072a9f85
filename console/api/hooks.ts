import {
  keepPreviousData,
  useMutation,
  type UseMutationResult,
  useQuery,
  useQueryClient,
  type UseQueryResult,
} from '@tanstack/react-query';
import { useState } from 'react';
import type { z } from 'zod';
import { useSession } from '../session/context.ts';
import type { Api, Call, Page } from './client.ts';

const LIVE_MS = 5_000;
export const PAGE_SIZE = 50;

export interface Reading extends Pick<Call, 'query' | 'team'> {
  /**
   * `live` reads again every few seconds while the page is in view. `costly` reads only when it appears or is told to,
   * for what makes a host or a guest work.
   */
  mode?: 'live' | 'costly';
  /** Anything whose change makes the answer out of date. */
  version?: unknown;
  /** The last answer stays in view, dimmed, while one for other parameters loads. */
  smooth?: boolean;
}

export function useRead<T>(
  key: unknown[],
  read: (api: Api, signal: AbortSignal) => Promise<T>,
  { mode, version, smooth }: Reading = {},
): UseQueryResult<T> {
  const { api } = useSession();
  return useQuery({
    queryKey: [...key, version],
    queryFn: ({ signal }) => read(api, signal),
    placeholderData: smooth ? keepPreviousData : undefined,
    refetchInterval: mode === 'live' && LIVE_MS,
    ...(mode === 'costly' && { staleTime: 'static', gcTime: 0 }),
  });
}

export function useGet<T>(path: string, schema: z.ZodType<T>, reading: Reading = {}): UseQueryResult<T> {
  const { query, team } = reading;
  return useRead([path, query, team], (api, signal) => api.json(path, schema, { query, team, signal }), reading);
}

/** Each is absent if there is no such page. */
export interface Paging {
  previous?: () => void;
  next?: () => void;
}

/** One page at a time, so that a screen costs the same however long the list is. Other parameters begin it anew. */
export function usePages<T>(path: string, schema: z.ZodType<T>, reading: Reading): [UseQueryResult<Page<T>>, Paging] {
  const list = JSON.stringify([path, reading.query, reading.team]);
  const [place, setPlace] = useState({ list, tokens: [] as string[] });
  const tokens = place.list === list ? place.tokens : [];
  const call = { query: { ...reading.query, nextToken: tokens.at(-1) }, team: reading.team };
  const result = useRead(['page', path, call], (api, signal) => api.page(path, schema, { ...call, signal }), reading);
  const next = result.isPlaceholderData ? undefined : result.data?.next;
  return [
    result,
    {
      previous: tokens.length > 0 ? () => setPlace({ list, tokens: tokens.slice(0, -1) }) : undefined,
      next: next === undefined ? undefined : () => setPlace({ list, tokens: [...tokens, next] }),
    },
  ];
}

/** A call that changes something. What is in view is read again afterwards, even if it has failed. */
export function useChange<Input = void, Result = unknown>(
  change: (api: Api, input: Input) => Promise<Result>,
): UseMutationResult<Result, Error, Input> {
  const [{ api }, client] = [useSession(), useQueryClient()];
  return useMutation({
    mutationFn: (input) => change(api, input),
    onSettled: () => void client.invalidateQueries(),
  });
}
