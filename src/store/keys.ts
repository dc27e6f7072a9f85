/** Spreads ids over folders, so that no listing has to read a huge one. */
const sharded = (id: string): string => `${id.slice(0, 2)}/${id}`;

/** Where everything lies in the object store. */
export const keys = {
  layer: (id: string): string => `layers/${sharded(id)}`,
  manifest: (snapshotId: string): string => `snapshots/${sharded(snapshotId)}.json`,
  vmmState: (snapshotId: string): string => `snapshots/${sharded(snapshotId)}.state`,
  template: (id: string): string => `templates/${sharded(id)}.json`,
  host: (name: string): string => `hosts/${name}.json`,
  hosts: 'hosts/',
  /** Empty objects that list the templates of one kind. An entry may outlive its template. */
  indexEntry: (index: string, templateId: string): string => `${index}${sharded(templateId)}`,
  builtIndex: 'index/built/',
  snapshotIndex: 'index/snapshots/',
  sandboxSnapshotIndex: (sandboxId: string): string => `index/sandboxes/${sharded(sandboxId)}/`,
};
