import { Fragment, type ReactNode } from 'react';
import { Link } from 'react-router';
import { Folder, type FolderEntry } from '../../../domain/timeline/changes.ts';
import { formatBytes } from '../../../util/format.ts';
import { printable } from '../../../util/printable.ts';
import { hasStatus, route, searchOf } from '../../api/client.ts';
import { usePages } from '../../api/hooks.ts';
import type { Summary } from '../../api/schemas.ts';
import { Icon } from '../../ui/icons.tsx';
import { Choices, useQueryParams } from '../../ui/params.tsx';
import { Card } from '../../ui/screen.tsx';
import { Empty, Loaded } from '../../ui/states.tsx';
import { Pager, Table } from '../../ui/table.tsx';
import { Changes } from './changes.tsx';
import { FileView, type Place } from './file.tsx';

const linkTo = ({ step, path }: Place, isFile = false): { search: string } => ({
  search: searchOf({ step, [isFile ? 'file' : 'path']: path }),
});

function Crumbs(place: Place): ReactNode {
  const names = place.path.split('/').filter(Boolean);
  return (
    <nav className="crumbs mono" aria-label="Path">
      <Link to={linkTo({ ...place, path: '/' })} aria-label="The root directory">
        <Icon name="folder" />
      </Link>
      {names.length === 0 && '/'}
      {names.map((name, at) => (
        <Fragment key={at}>
          /
          {at === names.length - 1 ? (
            <strong>{printable(name)}</strong>
          ) : (
            <Link to={linkTo({ ...place, path: `/${names.slice(0, at + 1).join('/')}` })}>{printable(name)}</Link>
          )}
        </Fragment>
      ))}
    </nav>
  );
}

function FolderView(place: Place): ReactNode {
  const { id, step, path } = place;
  const [result, paging] = usePages(route`/sandboxes/${id}/files/list`, Folder, {
    query: { path, step },
    mode: 'costly',
  });
  // What a link leads to is known only once it is followed.
  if (hasStatus(result.error, 400)) return <FileView {...place} />;
  const nameOf = ({ name, type }: FolderEntry): ReactNode => (
    <Link
      className="with-icon mono"
      to={linkTo({ ...place, path: `${path.replace(/\/$/, '')}/${name}` }, type === 'file')}
    >
      <Icon name={type === 'directory' ? 'folder' : 'file'} />
      {printable(name)}
    </Link>
  );
  return (
    <>
      <Loaded result={result} waiting="Reading the disk…">
        {({ body: { entries } }) =>
          entries.length === 0 ? (
            <Empty
              title="This directory is empty"
              command={step === undefined ? `aenv upload ${id} <file> <path>` : undefined}
            >
              Volumes, and what is only in memory, such as /dev/shm, are not shown.
            </Empty>
          ) : (
            <Table
              label="Files"
              rows={entries}
              keyOf={({ name }) => name}
              columns={[
                { name: 'Name', kind: 'wide', cell: nameOf },
                {
                  name: 'Size',
                  kind: 'number',
                  cell: ({ type, size }) =>
                    type === 'file' ? formatBytes(size) : <span className="muted">{type}</span>,
                },
              ]}
            />
          )
        }
      </Loaded>
      <Pager {...paging} />
    </>
  );
}

export function Files({ sandbox: { sandboxID: id, state, checkpoints } }: { sandbox: Summary }): ReactNode {
  const [params, change] = useQueryParams();
  if (state === 'ended' && checkpoints !== 'kept') {
    return (
      <Card>
        <Empty title="Its files went with it" command="aenv start base --metadata aenv.checkpoints=true">
          {checkpoints === 'expired'
            ? 'Its checkpoints have expired.'
            : 'A sandbox with checkpoints keeps them for a day after its end.'}
        </Empty>
      </Card>
    );
  }
  const step = /^\d{1,9}$/.test(params.get('step') ?? '') ? Number(params.get('step')) : undefined;
  const file = params.get('file');
  const place = { id, step, path: file ?? params.get('path') ?? '/' };
  const showsChanges = params.has('changes');
  const present = state === 'ended' ? 'At its last checkpoint' : 'Now';
  return (
    <Card>
      <div className="card-head">
        {showsChanges ? <h2>Changed since its start</h2> : <Crumbs {...place} />}
        <div className="row">
          {step === undefined ? (
            <span className="muted">{present}</span>
          ) : (
            <button
              className="pair chosen"
              aria-label={`At step ${step}. Show the latest instead`}
              onClick={() => change({ step: undefined })}
            >
              At step {step} <Icon name="close" />
            </button>
          )}
          <Choices
            label="Files"
            value={showsChanges ? 'changes' : 'all'}
            choices={[
              ['all', 'Browse'],
              ['changes', 'Changes'],
            ]}
            onChange={(value) => change({ changes: value === 'changes' ? 'true' : undefined })}
          />
        </div>
      </div>
      {showsChanges ? (
        <div className="padded">
          <Changes id={id} to={step} />
        </div>
      ) : file === null ? (
        <FolderView {...place} />
      ) : (
        <FileView {...place} />
      )}
    </Card>
  );
}
