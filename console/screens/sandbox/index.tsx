import type { UseQueryResult } from '@tanstack/react-query';
import type { ReactNode } from 'react';
import { Link, NavLink, useParams } from 'react-router';
import { SandboxEvents } from '../../../domain/history.ts';
import { printable } from '../../../util/printable.ts';
import { route, searchOf } from '../../api/client.ts';
import { useGet } from '../../api/hooks.ts';
import { Summary } from '../../api/schemas.ts';
import { useSession } from '../../session/context.ts';
import { Icon } from '../../ui/icons.tsx';
import { useTeamName } from '../../ui/params.tsx';
import { Card, Facts, Screen } from '../../ui/screen.tsx';
import { Empty, Loaded } from '../../ui/states.tsx';
import { formatSize, StateBadge, Time, toneOfEnd } from '../../ui/values.tsx';
import { SandboxActions } from '../sandboxes/actions.tsx';
import { Pairs } from '../sandboxes/pairs.tsx';
import { Files } from './files.tsx';
import { Metrics } from './metrics.tsx';
import { Ports } from './ports.tsx';
import { TerminalTab } from './terminal.tsx';
import { Timeline } from './timeline.tsx';
import { ForkTree } from './tree.tsx';

const PARENT = { to: '/sandboxes', name: 'Sandboxes' };
const TABS = {
  '': 'Timeline',
  metrics: 'Metrics',
  forks: 'Forks',
  files: 'Files',
  ports: 'Ports',
  terminal: 'Terminal',
};

const mountsOf = (mounts: { name: string; path: string; readOnly?: boolean }[]): ReactNode =>
  mounts.length > 0 &&
  mounts.map(({ name, path, readOnly }) => (
    <div key={path}>
      {printable(name)} <span className="muted">at</span> <code>{printable(path)}</code>
      {readOnly && <span className="muted">, read-only</span>}
    </div>
  ));

function About({ sandbox }: { sandbox: Summary }): ReactNode {
  const [{ teams }, teamName] = [useSession().identity, useTeamName()];
  const { state, startedAt, endAt, endedAt, expiresAt, alias, templateID } = sandbox;
  return (
    <Card>
      <Facts
        facts={{
          Template: <Link to={`/sandboxes${searchOf({ template: templateID })}`}>{alias ?? templateID}</Link>,
          Size: formatSize(sandbox),
          Host: sandbox.clientID,
          Team: teams.length > 1 && teamName(sandbox.teamID),
          Key: sandbox.key,
          Started: <Time at={startedAt} />,
          'Times out': state === 'running' && <Time at={endAt} />,
          Expires: expiresAt ? <Time at={expiresAt} /> : undefined,
          Ended: endedAt && <Time at={endedAt} />,
          Checkpoints: sandbox.checkpoints,
          Volumes: mountsOf(sandbox.volumeMounts),
          Drives: mountsOf(
            sandbox.attachedDrives.map(({ source, mountPath, readOnly }) => ({
              name: source.image.replace(/(@sha256:.{12}).*/, '$1'),
              path: mountPath,
              readOnly,
            })),
          ),
          Metadata: <Pairs metadata={sandbox.metadata} />,
        }}
      />
    </Card>
  );
}

interface TabProps {
  tab: string;
  sandbox: Summary;
  events: UseQueryResult<SandboxEvents>;
}

function Tab({ tab, sandbox, events }: TabProps): ReactNode {
  if (tab === '') return <Timeline sandbox={sandbox} events={events} />;
  if (tab === 'metrics') return <Metrics sandbox={sandbox} />;
  if (tab === 'forks') return <ForkTree sandbox={sandbox} />;
  if (tab === 'files') return <Files sandbox={sandbox} />;
  if (tab === 'ports') return <Ports sandbox={sandbox} />;
  return tab !== 'terminal' && <Empty title="A sandbox has no such tab" />;
}

function Found({ sandbox, tab }: Omit<TabProps, 'events'>): ReactNode {
  const { sandboxID: id, state, suspended, endAt, endReason, endDetail } = sandbox;
  // They are read from the workflow's whole history, so only again once something has happened.
  const events = useGet(route`/sandboxes/${id}/events`, SandboxEvents, {
    version: [state, suspended, endAt],
    smooth: true,
  });
  const temporalUrl = events.data?.temporalUrl;
  const actions = (
    <>
      {temporalUrl && /^https?:/.test(temporalUrl) && (
        <a
          className="button"
          href={temporalUrl}
          target="_blank"
          rel="noreferrer"
          title="The embedded Temporal takes any name, and the root key as the password"
        >
          History in Temporal UI <Icon name="external" />
        </a>
      )}
      <SandboxActions {...sandbox} />
    </>
  );
  return (
    <Screen title={id} parent={PARENT} badges={<StateBadge {...sandbox} />} actions={actions}>
      {endReason && endDetail && <p className={`notice ${toneOfEnd(endReason)}`}>{printable(endDetail)}</p>}
      <About sandbox={sandbox} />
      <nav className="tabs" aria-label="Sandbox">
        {Object.entries(TABS).map(([part, name]) => (
          <NavLink key={part} to={route`/sandboxes/${id}` + (part && `/${part}`)} end>
            {name}
          </NavLink>
        ))}
      </nav>
      <Tab tab={tab} sandbox={sandbox} events={events} />
      {/* It stays behind the other tabs, so that a look at those does not end the shell. */}
      <TerminalTab sandbox={sandbox} isShown={tab === 'terminal'} />
    </Screen>
  );
}

export function SandboxScreen(): ReactNode {
  const { id = '', tab = '' } = useParams();
  const result = useGet(route`/sandboxes/${id}/summary`, Summary, { mode: 'live' });
  const loaded = <Loaded result={result}>{(sandbox) => <Found sandbox={sandbox} tab={tab} />}</Loaded>;
  if (result.data) return loaded;
  return (
    <Screen title={id} parent={PARENT}>
      <Card>{loaded}</Card>
    </Screen>
  );
}
