import type { ReactNode } from 'react';
import { Link, useParams } from 'react-router';
import { z } from 'zod';
import { TemplateVersion } from '../../../domain/template.ts';
import { formatBytes, formatDuration } from '../../../util/format.ts';
import { hasStatus, route, searchOf } from '../../api/client.ts';
import { PAGE_SIZE, type Paging, usePages } from '../../api/hooks.ts';
import { type Build, TemplateDetail } from '../../api/schemas.ts';
import { changed, useQueryParams, useTeamScope } from '../../ui/params.tsx';
import { Card, Facts, Screen } from '../../ui/screen.tsx';
import { Empty, Loaded } from '../../ui/states.tsx';
import { Pager, Table } from '../../ui/table.tsx';
import { Badge, BuildBadge, DurabilityBadge, formatSize, NONE, SandboxLink, Time } from '../../ui/values.tsx';
import { RetryUpload } from '../retry-upload.tsx';
import { StartSandbox } from '../start-sandbox.tsx';
import { BuildLog } from './build-log.tsx';

const Versions = z.array(TemplateVersion);
const BUILDS_SHOWN = 10;

function Tags({ templateID, name, team }: { templateID: string; name: string; team?: string }): ReactNode {
  const query = { limit: PAGE_SIZE };
  const [result, paging] = usePages(route`/templates/${templateID}/versions`, Versions, { query, team, mode: 'live' });
  const sourceOf = ({ sandboxID, source }: TemplateVersion): ReactNode =>
    sandboxID ? <SandboxLink id={sandboxID} /> : source ? <code>{source}</code> : NONE;
  const actionsOf = ({ tag, durability }: TemplateVersion): ReactNode => (
    <div className="row end">
      {durability === 'failed' && <RetryUpload id={`${templateID}:${tag}`} team={team} />}
      <StartSandbox name="Start a sandbox" from={`${name}:${tag}`} team={team} />
    </div>
  );
  return (
    <Card title="Tags">
      {hasStatus(result.error, 404) ? (
        <Empty title="No tags yet">It gets one when a build succeeds.</Empty>
      ) : (
        <Loaded result={result}>
          {({ body }) => (
            <Table
              label="Tags"
              rows={body}
              keyOf={({ tag }) => tag}
              columns={[
                { name: 'Tag', cell: ({ tag }) => <code>{tag}</code> },
                { name: 'Durability', cell: (version) => <DurabilityBadge {...version} /> },
                { name: 'Source', kind: 'wide', cell: sourceOf },
                { name: 'Size', cell: formatSize },
                {
                  name: 'Stored',
                  kind: 'number',
                  cell: ({ storedBytes }) => (storedBytes === undefined ? NONE : formatBytes(storedBytes)),
                },
                { name: 'Made', cell: ({ createdAt }) => <Time at={createdAt} /> },
                { name: 'Actions', kind: 'actions', cell: actionsOf },
              ]}
            />
          )}
        </Loaded>
      )}
      <Pager {...paging} />
    </Card>
  );
}

function Builds({ builds, paging }: { builds: Build[]; paging: Paging }): ReactNode {
  const [params] = useQueryParams();
  const linkOf = ({ buildID }: Build): ReactNode => (
    <Link className="mono" to={{ search: changed(params, { build: buildID }).toString() }} replace>
      {buildID.slice(0, 8)}
    </Link>
  );
  const timeOf = ({ createdAt, finishedAt }: Build): ReactNode =>
    finishedAt && finishedAt > createdAt ? formatDuration(Date.parse(finishedAt) - Date.parse(createdAt)) : NONE;
  return (
    <Card title="Builds">
      <Table
        label="Builds"
        rows={builds}
        keyOf={({ buildID }) => buildID}
        columns={[
          { name: 'Build', cell: linkOf },
          { name: 'Status', cell: ({ status }) => <BuildBadge status={status} /> },
          { name: 'Tags', kind: 'wide', cell: ({ tags }) => tags.join(', ') || NONE },
          { name: 'Took', kind: 'number', cell: timeOf },
          { name: 'Requested', cell: ({ createdAt }) => <Time at={createdAt} /> },
        ]}
      />
      <Pager {...paging} names={['Newer', 'Older']} />
    </Card>
  );
}

/** A snapshot is a template that no build made. */
export function TemplateScreen({ kind }: { kind: 'template' | 'snapshot' }): ReactNode {
  const [{ id = '' }, [params], { team }] = [useParams(), useQueryParams(), useTeamScope()];
  const reading = { query: { limit: BUILDS_SHOWN }, team, mode: 'live', smooth: true } as const;
  const [result, paging] = usePages(route`/templates/${id}`, TemplateDetail, reading);
  const template = result.data?.body;
  const name = template?.aliases[0] ?? id;
  const parent = { to: `/${kind}s${searchOf({ team })}`, name: kind === 'template' ? 'Templates' : 'Snapshots' };
  return (
    <Screen title={name} parent={parent} badges={template?.public && <Badge tone="info">public</Badge>}>
      <Loaded result={result}>
        {({ body: { templateID, source, digest, fallback, builds, buildID, ...rest } }) => (
          <>
            {fallback && <p className="notice warn">{fallback.message}</p>}
            <Card>
              <Facts
                facts={{
                  Id: <code>{templateID}</code>,
                  Size: formatSize(rest),
                  Updated: <Time at={rest.updatedAt} />,
                  Sandboxes: (
                    <Link to={`/sandboxes${searchOf({ template: templateID, team })}`}>Those that started from it</Link>
                  ),
                  Source: source && <code>{source}</code>,
                  Digest: digest && <code>{digest}</code>,
                }}
              />
            </Card>
            <Tags templateID={templateID} name={name} team={team} />
            {kind === 'template' && <Builds builds={builds} paging={paging} />}
            {kind === 'template' && (
              <BuildLog
                templateID={templateID}
                buildID={params.get('build') ?? builds[0]?.buildID ?? buildID}
                team={team}
              />
            )}
          </>
        )}
      </Loaded>
    </Screen>
  );
}
