import { structuredPatch } from 'diff';
import { type ReactNode, useMemo, useState } from 'react';
import { type Change, Diff } from '../../../domain/timeline/changes.ts';
import { formatBytes } from '../../../util/format.ts';
import { printable } from '../../../util/printable.ts';
import { route } from '../../api/client.ts';
import { useGet } from '../../api/hooks.ts';
import { Icon } from '../../ui/icons.tsx';
import { Loaded } from '../../ui/states.tsx';
import { Badge, counted, readable } from '../../ui/values.tsx';

const SHOWN_AT_ONCE = 100;
/** So few changes are shown with their patches from the start. */
const OPENED = 3;
const MAX_LINES = 2_000;
const MAX_LINE_LENGTH = 2_000;
const COMPARE_MS = 1_000;
const LINE_CLASSES: Partial<Record<string, string>> = { '+': 'added', '-': 'deleted', ' ': 'same' };
const TONES = { added: 'good', modified: 'warn', deleted: 'bad' } as const;

interface Range {
  id: string;
  /** Steps. Without them, the start and now. */
  from?: number;
  to?: number;
}

interface Line {
  sign: string;
  text: string;
  before?: number;
  after?: number;
}

/** Undefined if the two differ so much that comparing them would stall the page. */
function linesOf(before: string, after: string): Line[] | undefined {
  return structuredPatch('', '', before, after, '', '', { context: 3, timeout: COMPARE_MS })?.hunks.flatMap(
    (hunk, at) => {
      let { oldStart, newStart } = hunk;
      const lines = hunk.lines.map((line): Line => {
        const sign = line.charAt(0);
        return {
          sign,
          text: line.slice(1),
          before: sign === ' ' || sign === '-' ? oldStart++ : undefined,
          after: sign === ' ' || sign === '+' ? newStart++ : undefined,
        };
      });
      return at === 0 ? lines : [{ sign: '', text: '⋯' }, ...lines];
    },
  );
}

function Patch({ path, text }: Change): ReactNode {
  const lines = useMemo(() => text && linesOf(text.before, text.after), [text]);
  if (!text) return <p className="muted">It is not a text file of up to 1 MiB.</p>;
  if (!lines) return <p className="muted">The two versions are too different to compare here.</p>;
  if (lines.length === 0)
    return <p className="muted">{text.after === '' ? 'It is empty.' : 'Only its mode or owner differs.'}</p>;
  return (
    <div className="patch" tabIndex={0} role="group" aria-label={`Changes to ${path}`}>
      {lines.slice(0, MAX_LINES).map(({ sign, text: line, before, after }, at) => (
        <div key={at} className={LINE_CLASSES[sign] ?? 'muted'}>
          <span>{before}</span>
          <span>{after}</span>
          <code>
            {sign} {readable(line.slice(0, MAX_LINE_LENGTH).replace(/\r$/, ''))}
            {line.length > MAX_LINE_LENGTH && '…'}
          </code>
        </div>
      ))}
      {lines.length > MAX_LINES && <p className="muted">And {counted(lines.length - MAX_LINES, 'more line')}.</p>}
    </div>
  );
}

function ReadPatch({ id, from, to, path }: Range & { path: string }): ReactNode {
  const result = useGet(route`/sandboxes/${id}/diff`, Diff, { query: { from, to, path, text: true }, mode: 'costly' });
  return (
    <Loaded result={result}>
      {({ changes }) => {
        const change = changes.find((each) => each.path === path);
        return change ? <Patch {...change} /> : <p className="muted">It no longer differs.</p>;
      }}
    </Loaded>
  );
}

interface ChangeRowProps extends Range {
  change: Change;
  isDirectory: boolean;
  opened: boolean;
}

function ChangeRow({ change: { path, change, size }, isDirectory, opened, ...range }: ChangeRowProps): ReactNode {
  const [isOpen, setOpen] = useState(opened && !isDirectory);
  const content = (
    <>
      <Icon name={isDirectory ? 'folder' : 'chevron'} />
      <code>{printable(path)}</code>
      {size > 0 && <span className="muted">{formatBytes(size)}</span>}
      <Badge tone={TONES[change]}>{change}</Badge>
    </>
  );
  return (
    <li>
      {isDirectory ? (
        <div className="change">{content}</div>
      ) : (
        <button className="change" aria-expanded={isOpen} onClick={() => setOpen(!isOpen)}>
          {content}
        </button>
      )}
      {isOpen && <ReadPatch {...range} path={path} />}
    </li>
  );
}

function ChangeList({ diff: { changes, truncated }, ...range }: Range & { diff: Diff }): ReactNode {
  const [shown, setShown] = useState(SHOWN_AT_ONCE);
  if (changes.length === 0) return <p className="muted">No file changed.</p>;
  return (
    <>
      <ul className="changes" aria-label="Changed files">
        {changes.slice(0, shown).map((change, at) => (
          <ChangeRow
            key={change.path}
            {...range}
            change={change}
            isDirectory={changes[at + 1]?.path.startsWith(`${change.path}/`) ?? false}
            opened={changes.length <= OPENED && range.to !== undefined}
          />
        ))}
      </ul>
      {changes.length > shown && (
        <button onClick={() => setShown(shown + 10 * SHOWN_AT_ONCE)}>
          Show more of {counted(changes.length, 'change')}
        </button>
      )}
      {truncated && <p className="notice warn">There are more changes than a diff can list.</p>}
    </>
  );
}

/** Paths first, and a file's text only once it is opened, since a step may change thousands. */
export function Changes({ id, from, to }: Range): ReactNode {
  const result = useGet(route`/sandboxes/${id}/diff`, Diff, { query: { from, to }, mode: 'costly' });
  return (
    <Loaded result={result} waiting="Comparing the disks…">
      {(diff) => <ChangeList id={id} from={from} to={to} diff={diff} />}
    </Loaded>
  );
}
