import { type ReactNode, useState } from 'react';
import { useNavigate } from 'react-router';
import { z } from 'zod';
import { isId } from '../../../domain/names.ts';
import { EndReason, isAskedFor, ListedState } from '../../../domain/sandbox.ts';
import { printable } from '../../../util/printable.ts';
import { type Query, route } from '../../api/client.ts';
import { Icon } from '../../ui/icons.tsx';
import { Choices, TeamPicker, useQueryParams, useTeamScope } from '../../ui/params.tsx';

const State = z.enum(['all', ...ListedState.options]).catch('all');
const Reason = z.enum(['platform', 'user', ...EndReason.options]);
const Instant = z.iso.datetime();
const TIMES = { startedAfter: 'started', endedAfter: 'ended' };

/** Only the overview's links set these, so that a list has what their figure counted. */
interface Since {
  name: keyof typeof TIMES;
  at: string;
}

export const wordsOf = ({ name, at }: Since): string => `${TIMES[name]} since ${new Date(at).toLocaleString()}`;

export interface Filter {
  state: z.infer<typeof State>;
  reason?: z.infer<typeof Reason>;
  template?: string;
  /** Each as `key=value`. */
  pairs: string[];
  times: Since[];
  team?: string;
  /** The API's query for it, but for the state. */
  query: Query;
}

const keyOf = (pair: string): string => pair.split('=', 1)[0] ?? '';

/** A key has one value, so a new pair replaces an older one. */
export const withPair = (pairs: string[], pair: string): string[] => [
  ...pairs.filter((other) => keyOf(other) !== keyOf(pair)),
  pair,
];

function reasonsOf(reason: z.infer<typeof Reason>): string {
  if (reason !== 'platform' && reason !== 'user') return reason;
  return EndReason.options.filter((each) => isAskedFor(each) === (reason === 'user')).join();
}

export function useFilter(): Filter {
  const [[params], { team, allTeams }] = [useQueryParams(), useTeamScope()];
  const reason = Reason.safeParse(params.get('reason')).data;
  const pairs = params.getAll('metadata').reduce(withPair, []);
  const template = params.get('template') ?? undefined;
  // As the SDKs do it: each key and value is percent-encoded, and then the pairs are a form.
  const encoded = pairs.map((pair) => [keyOf(pair), pair.slice(keyOf(pair).length + 1)].map(encodeURIComponent));
  const metadata = new URLSearchParams(encoded).toString() || undefined;
  const times = (['startedAfter', 'endedAfter'] as const).flatMap((name) => {
    const at = Instant.safeParse(params.get(name)).data;
    return at ? { name, at } : [];
  });
  const bounds = Object.fromEntries(times.map(({ name, at }) => [name, at]));
  const query = { allTeams, template, metadata, endReason: reason && reasonsOf(reason), ...bounds };
  const state = (reason ?? bounds.endedAfter) ? 'ended' : State.parse(params.get('state'));
  return { state, reason, template, pairs, times, team, query };
}

function Search({ pairs }: Pick<Filter, 'pairs'>): ReactNode {
  const [[, change], navigate] = [useQueryParams(), useNavigate()];
  const [text, setText] = useState('');
  function submit(): void {
    const given = text.trim();
    if (isId(given)) void navigate(route`/sandboxes/${given}`);
    else if (given !== '') change({ metadata: withPair(pairs, given) });
    setText('');
  }
  return (
    <form
      className="search"
      role="search"
      onSubmit={(event) => {
        event.preventDefault();
        submit();
      }}
    >
      <input
        aria-label="Metadata"
        placeholder="Metadata as key=value, or an id"
        title="Write key=value, such as trial=17, or a sandbox’s whole id"
        pattern=".*=.*|\s*[a-z0-9]{20}\s*"
        maxLength={4096}
        spellCheck={false}
        value={text}
        onChange={({ target }) => setText(target.value)}
      />
    </form>
  );
}

function TemplateField({ template = '' }: Pick<Filter, 'template'>): ReactNode {
  const [, change] = useQueryParams();
  const [draft, setDraft] = useState<string>();
  function apply(): void {
    if (draft !== undefined && draft.trim() !== template) change({ template: draft.trim() });
    setDraft(undefined);
  }
  return (
    <input
      className="short"
      aria-label="Template"
      placeholder="Any template"
      maxLength={512}
      spellCheck={false}
      value={draft ?? template}
      onChange={({ target }) => setDraft(target.value)}
      onBlur={apply}
      onKeyDown={({ key }) => key === 'Enter' && apply()}
    />
  );
}

const Chosen = ({ text, remove }: { text: string; remove: () => void }): ReactNode => (
  <button className="pair chosen" aria-label={`Remove the filter ${text}`} onClick={remove}>
    <span>{printable(text)}</span>
    <Icon name="close" />
  </button>
);

export function FilterBar({ state, reason, template, pairs, times }: Filter): ReactNode {
  const [, change] = useQueryParams();
  const reasons = (byUser: boolean): ReactNode =>
    EndReason.options.filter((each) => isAskedFor(each) === byUser).map((each) => <option key={each}>{each}</option>);
  return (
    <>
      <div className="row">
        <Choices
          label="State"
          value={state}
          choices={[
            ['all', 'All'],
            ['running', 'Running'],
            ['paused', 'Paused'],
            ['ended', 'Ended'],
          ]}
          onChange={(value) =>
            change({ state: value === 'all' ? undefined : value, reason: undefined, endedAfter: undefined })
          }
        />
        <Search pairs={pairs} />
        <TemplateField template={template} />
        <select
          aria-label="End reason"
          value={reason ?? ''}
          onChange={({ target }) => change({ state: 'ended', reason: target.value })}
        >
          <option value="">Any end reason</option>
          <optgroup label="The platform’s">
            <option value="platform">All of the platform’s</option>
            {reasons(false)}
          </optgroup>
          <optgroup label="The user’s">
            <option value="user">All of the user’s</option>
            {reasons(true)}
          </optgroup>
        </select>
        <TeamPicker />
      </div>
      {pairs.length + times.length > 0 && (
        <div className="row">
          {pairs.map((pair) => (
            <Chosen
              key={pair}
              text={pair}
              remove={() => change({ metadata: pairs.filter((other) => other !== pair) })}
            />
          ))}
          {times.map((since) => (
            <Chosen key={since.name} text={wordsOf(since)} remove={() => change({ [since.name]: undefined })} />
          ))}
        </div>
      )}
    </>
  );
}
