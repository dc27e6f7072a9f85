import type { ReactNode } from 'react';
import type { Quotas, TeamView } from '../../../domain/teams.ts';
import { route } from '../../api/client.ts';
import { useChange } from '../../api/hooks.ts';
import { Dialog, textIn } from '../../ui/dialog.tsx';

/** Each with its label, and how many of the API's units make one of the label's. */
const FIELDS: Record<keyof Quotas, [string, number]> = {
  maxSandboxes: ['Running sandboxes', 1],
  maxCpus: ['CPUs', 1],
  maxMemoryMB: ['Memory, in GiB', 1024],
  maxStoredBytes: ['Stored, in GiB', 1024 ** 3],
  maxBuilds: ['Builds at once', 1],
  maxTtlSeconds: ['Longest timeout, in seconds', 1],
  maxRequestsPerSecond: ['Calls a second', 1],
};

/** Adds a team, or changes the one that it is given. */
export function TeamDialog({ team, close }: { team?: TeamView; close: () => void }): ReactNode {
  const change = useChange((api, fields: FormData) => {
    const quotas = Object.entries(FIELDS).map(([name, [, unit]]) => {
      const text = textIn(fields, name);
      return [name, text === '' ? null : Math.round(Number(text) * unit)] as const;
    });
    const body = {
      quotas: Object.fromEntries(quotas),
      hostLogins: fields.has('hostLogins'),
      privateRegistries: fields.has('privateRegistries'),
    };
    return team
      ? api.fetch(route`/admin/teams/${team.teamID}`, { method: 'PATCH', body })
      : api.fetch('/admin/teams', { method: 'POST', body: { ...body, name: textIn(fields, 'name') } });
  });
  const submit = {
    name: team ? 'Save' : 'Add',
    run: (fields: FormData) => change.mutate(fields, { onSuccess: close }),
  };
  return (
    <Dialog title={team ? `Team ${team.name}` : 'Add a team'} onClose={close} submit={submit} change={change}>
      {!team && (
        <label className="field">
          Name
          <input name="name" required maxLength={32} spellCheck={false} autoComplete="off" />
        </label>
      )}
      <fieldset>
        <legend>Quotas. Lowering one ends nothing.</legend>
        {Object.entries(FIELDS).map(([name, [label, unit]]) => {
          const limit = team?.quotas[name as keyof Quotas];
          return (
            <label key={name} className="field">
              {label}
              <input
                name={name}
                type="number"
                min={0}
                step={unit === 1 ? 1 : 'any'}
                placeholder="No limit"
                defaultValue={limit === undefined ? undefined : limit / unit}
              />
            </label>
          );
        })}
      </fieldset>
      <label className="check">
        <input type="checkbox" name="hostLogins" defaultChecked={team?.hostLogins} /> Its pulls may use the hosts’
        registry logins
      </label>
      <label className="check">
        <input type="checkbox" name="privateRegistries" defaultChecked={team?.privateRegistries} /> It may pull from
        private addresses
      </label>
    </Dialog>
  );
}
