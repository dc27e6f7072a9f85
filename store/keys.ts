/** Spreads ids over folders, so that no listing has to read a huge one. */
const sharded = (id: string): string => `${id.slice(0, 2)}/${id}`;

/** What belongs to `default` lies where it did before there were teams. */
const teamFolder = (teamId: string | undefined): string => (teamId === undefined ? '' : `teams/${teamId}/`);

/** Where everything lies in the object store. */
export const keys = {
  layer: (id: string): string => `layers/${sharded(id)}`,
  manifest: (snapshotId: string): string => `snapshots/${sharded(snapshotId)}.json`,
  vmmState: (snapshotId: string): string => `snapshots/${sharded(snapshotId)}.state`,
  template: (id: string): string => `templates/${sharded(id)}.json`,
  fleet: 'fleet.json',
  allWebhooks: 'webhooks/',
  webhooks: (teamId: string): string => `webhooks/${teamId}.json`,
  hosts: 'hosts/',
  host: (name: string): string => `hosts/${name}.json`,
  apiKeys: 'api-keys.json',
  secrets: (teamId: string): string => `secrets/${teamId}.json`,
  allVolumes: 'volumes/',
  volumes: (teamId: string): string => `volumes/${teamId}.json`,
  /** Empty objects that list the templates of one kind. An entry may outlive its template. */
  indexEntry: (index: string, templateId: string): string => `${index}${sharded(templateId)}`,
  builtIndex: (teamId?: string): string => `index/${teamFolder(teamId)}built/`,
  snapshotIndex: (teamId?: string): string => `index/${teamFolder(teamId)}snapshots/`,
  sandboxSnapshotIndex: (sandboxId: string): string => `index/sandboxes/${sharded(sandboxId)}/`,
  build: (id: string): string => `builds/${sharded(id)}/build.json`,
  /** Exists from a build's start to its end. */
  buildPlan: (id: string): string => `build-plans/${sharded(id)}.json`,
  /** Sealed, and as short-lived as the plan. */
  buildSecrets: (id: string): string => `build-plans/${sharded(id)}.secrets.json`,
  runningBuilds: (teamId: string): string => `running-builds/${teamId}.json`,
  buildLog: (id: string): string => `builds/${sharded(id)}/log/`,
  /** Empty objects whose names end in the ids of a template's builds, newest first. */
  templateBuilds: (templateId: string): string => `index/builds/${sharded(templateId)}/`,
  upload: (id: string): string => `uploads/${sharded(id)}`,
  allExports: 'exports/',
  exports: (teamId: string): string => `exports/${teamId}.json`,
  /** Each attempt at an export writes an archive of its own. */
  archives: (exportId: string): string => `archives/${sharded(exportId)}/`,
  archive: (exportId: string, archiveId: string): string => `${keys.archives(exportId)}${archiveId}.tar`,
  /** Stands for a layer that is read from its registry, and lives as long as that layer would. */
  remoteLayer: (id: string): string => `remote-layers/${sharded(id)}.json`,
  /** The folder of all that is recorded of a sandbox. */
  records: (sandboxId: string): string => `records/${sharded(sandboxId)}/`,
  // Anything under `cache/` may be deleted at any time.
  uploadName: (filesHash: string, teamId?: string): string =>
    `cache/uploads/${teamFolder(teamId)}${sharded(filesHash)}.json`,
  cacheMount: (hash: string): string => `cache/mounts/${sharded(hash)}.json`,
  conversion: (hash: string): string => `cache/conversions/${sharded(hash)}.json`,
  cachedStep: (hash: string): string => `cache/steps/${sharded(hash)}.json`,
  cachedSnapshot: (hash: string): string => `cache/snapshots/${sharded(hash)}.json`,
  knownImage: (hash: string): string => `cache/images/${sharded(hash)}.json`,
  startProfile: (snapshotId: string): string => `cache/starts/${sharded(snapshotId)}.json`,
  buildLead: (recipe: string): string => `cache/leads/${sharded(recipe)}.json`,
};
