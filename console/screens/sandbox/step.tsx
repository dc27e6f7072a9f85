import type { ReactNode } from 'react';
import { Link } from 'react-router';
import { parseCheckpointName } from '../../../domain/timeline/checkpoints.ts';
import { hasFailed, type StepCause, type StepView } from '../../../domain/timeline/steps.ts';
import { formatDuration } from '../../../util/format.ts';
import { printable } from '../../../util/printable.ts';
import { route } from '../../api/client.ts';
import type { Summary } from '../../api/schemas.ts';
import { useSession } from '../../session/context.ts';
import { Icon } from '../../ui/icons.tsx';
import { Badge, Clock, TextBlock, withoutEscapes } from '../../ui/values.tsx';
import { StartSandbox } from '../start-sandbox.tsx';
import { Changes } from './changes.tsx';

const SHOWN_LENGTH = 300;

const CAUSES: Record<StepCause, string> = {
  'out-of-memory': 'It ran out of memory: the guest’s kernel killed this command or one of its children.',
  timeout: 'Its own timeout passed.',
  signal: 'A signal ended it.',
  'disk-full': 'The sandbox’s disk was full.',
  'too-many-processes': 'It reached its limit of processes.',
  interrupted: 'Its machine ended, went back or was lost first, or its client left.',
};

const subjectOf = ({ command, paths, path }: StepView): string => command ?? paths?.join('\n') ?? path ?? '';
const stepIn = (checkpoint: string | null): number | undefined => parseCheckpointName(checkpoint ?? '')?.step;

function whyNoDiff({ checkpoints }: Summary, step: StepView): ReactNode {
  if (checkpoints === 'expired') return 'This sandbox’s checkpoints have expired.';
  if (checkpoints === 'kept')
    return `This step ${step.cause ? 'was interrupted' : 'has not ended'}, so it has no checkpoint.`;
  return (
    <>
      To see what each step changed, and to start from it, create sandboxes with the metadata{' '}
      <code>aenv.checkpoints=true</code>.
    </>
  );
}

function StepDetail({ sandbox, step }: { sandbox: Summary; step: StepView }): ReactNode {
  const { number, kind, user, cause, error, stdout, stderr, checkpoint, checkpointBefore } = step;
  const team = useSession().identity.isRoot ? sandbox.teamID : undefined;
  const hasOutput = kind === 'command' || kind === 'terminal' || kind === 'code';
  return (
    <div className="step-detail">
      {cause && <p className="notice bad">{CAUSES[cause]}</p>}
      {error && !/^exit status \d+$/.test(error) && <p className="notice bad">{printable(error)}</p>}
      <h3>
        {step.command === null ? 'Paths' : kind === 'code' ? 'Code' : 'Command'}
        {user && <span className="muted"> as {printable(user)}</span>}
      </h3>
      <TextBlock label="What it was asked" text={subjectOf(step)} />
      {Object.entries({ Output: stdout, 'Error output': stderr }).map(
        ([name, text]) =>
          text && (
            <div key={name}>
              <h3>{name}</h3>
              <TextBlock label={name} text={withoutEscapes(text)} />
            </div>
          ),
      )}
      {hasOutput && !sandbox.recordsOutput && (
        <p className="muted">
          Output is kept only with the metadata <code>aenv.recordOutput=true</code>.
        </p>
      )}
      <h3>Files that it changed</h3>
      {checkpoint ? (
        <Changes id={sandbox.sandboxID} from={stepIn(checkpointBefore) ?? 0} to={number} />
      ) : (
        <p className="muted">{whyNoDiff(sandbox, step)}</p>
      )}
      <div className="row">
        {checkpoint && <StartSandbox name="Start a sandbox from this step" from={checkpoint} team={team} primary />}
        {checkpointBefore && <StartSandbox name="Start from just before it" from={checkpointBefore} team={team} />}
        {checkpoint && (
          <Link className="button" to={route`/sandboxes/${sandbox.sandboxID}/files?step=${number}`}>
            Browse its files
          </Link>
        )}
      </div>
    </div>
  );
}

interface StepRowProps {
  sandbox: Summary;
  step: StepView;
  isOpen: boolean;
  toggle: () => void;
}

export function StepRow({ sandbox, step, isOpen, toggle }: StepRowProps): ReactNode {
  const { number, kind, startedAt, durationMs, exitCode, cause } = step;
  return (
    <li className={hasFailed(step) && cause !== 'interrupted' ? 'has-failed' : undefined}>
      <button className="entry" aria-expanded={isOpen} onClick={toggle}>
        <span className="mark">
          <Icon name="chevron" />
          <span className="unseen">Step </span>
          {number}
        </span>
        <span className="kind">{kind}</span>
        <span className="what">
          <code>{printable(subjectOf(step).slice(0, SHOWN_LENGTH).replaceAll('\n', ' '))}</code>
          {cause && <Badge tone={cause === 'interrupted' ? 'warn' : 'bad'}>{cause}</Badge>}
          {exitCode !== null && exitCode !== 0 && <Badge tone="bad">{`exit ${exitCode}`}</Badge>}
          {durationMs === null && !cause && <Badge tone="info">running</Badge>}
        </span>
        <span className="took">{durationMs !== null && formatDuration(durationMs)}</span>
        <Clock at={startedAt} />
      </button>
      {isOpen && <StepDetail sandbox={sandbox} step={step} />}
    </li>
  );
}
