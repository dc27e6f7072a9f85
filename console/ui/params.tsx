// A screen's choices are in its address, so that they can be shared and gone back to.
import type { ReactNode } from 'react';
import { useSearchParams } from 'react-router';
import { useSession } from '../session/context.ts';

/** An empty or undefined value takes its parameter away. */
export type Changes = Record<string, string | string[] | undefined>;

export function changed(params: URLSearchParams, changes: Changes): URLSearchParams {
  const next = new URLSearchParams(params);
  for (const [name, value] of Object.entries(changes)) {
    next.delete(name);
    for (const each of [value ?? []].flat()) if (each !== '') next.append(name, each);
  }
  return next;
}

export function useQueryParams(): [URLSearchParams, (changes: Changes, options?: { replace: boolean }) => void] {
  const [params, setParams] = useSearchParams();
  // From the address itself, since `params` may not have the change before this one yet.
  return [params, (changes, options) => setParams(changed(new URLSearchParams(location.search), changes), options)];
}

/** `team` is for a call's header, and `allTeams` for its query. Any key but the root key has only its own team. */
export function useTeamScope(): { team?: string; allTeams?: true } {
  const [{ identity }, [params]] = [useSession(), useSearchParams()];
  if (!identity.isRoot) return {};
  const team = params.get('team');
  return team ? { team: encodeURIComponent(team) } : { allTeams: true };
}

export function useTeamName(): (teamID: string) => string {
  const { teams } = useSession().identity;
  return (teamID) => teams.find((team) => team.teamID === teamID)?.name ?? 'removed';
}

/** With `single`, a screen shows one team at a time, at first the key's own. */
export function TeamPicker({ single = false }: { single?: boolean }): ReactNode {
  const [{ identity }, [params, change]] = [useSession(), useQueryParams()];
  if (identity.teams.length < 2) return null;
  const value = params.get('team') ?? (single ? identity.team : '');
  return (
    <select aria-label="Team" value={value} onChange={({ target }) => change({ team: target.value })}>
      {!single && <option value="">All teams</option>}
      {identity.teams.map(({ name }) => (
        <option key={name}>{name}</option>
      ))}
    </select>
  );
}

interface ChoicesProps<Value> {
  label: string;
  value: Value;
  /** Each value with its name. */
  choices: [Value, string][];
  onChange: (value: Value) => void;
}

export function Choices<Value extends string>({ label, value, choices, onChange }: ChoicesProps<Value>): ReactNode {
  return (
    <div className="choices" role="group" aria-label={label}>
      {choices.map(([each, name]) => (
        <button key={each} type="button" aria-pressed={each === value} onClick={() => onChange(each)}>
          {name}
        </button>
      ))}
    </div>
  );
}
