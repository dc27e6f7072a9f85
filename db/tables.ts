/** The tables as the last migration leaves them. Every integer is a number, and SQLite has no booleans. */
export interface Tables {
  meta: MetaTable;
  usage_sandboxes: UsageSandboxTable;
  usage_metadata: UsageMetadataTable;
  runs: RunTable;
  usage_changes: UsageChangeTable;
  usage_days: UsageDayTable;
  audit_log: AuditTable;
  events: EventTable;
  webhook_attempts: AttemptTable;
  stored_objects: StoredObjectTable;
  sandboxes: SandboxTable;
  sandbox_metadata: MetadataTable;
  hosts: HostTable;
  reservations: ReservationTable;
  team_load: LoadStep & { team_id: string };
  stats: StatTable;
  failed_uploads: FailedUploadTable;
}

/** An object of the store, by its key, and a team that holds it. Times are in milliseconds. */
export interface StoredObjectTable {
  team_id: string;
  key: string;
  bytes: number;
  template_id: string;
  public_since: number | null;
  written_at: number;
}

/** What usage is grouped by. */
export interface UsageGroups {
  team_id: string;
  key_name: string | null;
  template_id: string;
  template_name: string | null;
}

/** It outlasts the sandbox's row in the index. `uid` is `uidOf` the sandbox. */
export interface UsageSandboxTable extends UsageGroups {
  uid: string;
  ended_at: number | null;
  end_reason: string | null;
}

/** `name` is a hash, and `value` JSON. */
export interface UsageMetadataTable {
  uid: string;
  name: string;
  value: string;
}

/** From a start or a resume to a pause or the end. */
export interface RunTable extends UsageGroups {
  uid: string;
  run: number;
  started_at: number;
  ended_at: number;
  cpus: number;
  memory_mib: number;
}

/** Runs of one size that took `ms` in all, or sandboxes that ended for a reason. Runs have an empty reason. */
interface UsageFigures {
  end_reason: string;
  cpus: number;
  memory_mib: number;
  count: number;
  ms: number;
}

/** What `usage_days` still lacks. It is negative for what a row was before, and 0 for a run that the totals leave out. */
export interface UsageChangeTable extends UsageGroups, UsageFigures {
  at: number;
  cause: 'insert' | 'update' | 'delete';
}

/** A group's figures in a day of UTC. `kind` is a grouping, and `value` is empty where it has none. */
export interface UsageDayTable extends UsageFigures {
  kind: string;
  day: number;
  team_id: string;
  value: string;
  template_name: string | null;
}

/** `entry` is JSON. */
export interface AuditTable {
  id: string;
  at: number;
  key_name: string;
  entry: string;
}

/** `event` is JSON. `due_at` is null once its deliveries have been started. */
export interface EventTable {
  id: string;
  team_id: string;
  sandbox_id: string;
  type: string;
  at: number;
  revision: number;
  due_at: number | null;
  event: string;
}

/** `attempt` is JSON. */
export interface AttemptTable {
  event_id: string;
  id: string;
  webhook_id: string;
  event_at: number;
  event_type: string;
  at: number;
  status: string;
  duration_ms: number;
  attempt: string;
}

/** Facts about the database itself. */
export interface MetaTable {
  key: string;
  value: string;
}

/** `facts` and `status` are JSON. The other columns repeat what queries need of them, with times in milliseconds. */
export interface SandboxTable {
  id: string;
  started_at: number;
  team_id: string;
  template_id: string;
  ancestor_id: string | null;
  facts: string;
  cpus: number;
  memory_mib: number;
  revision: number;
  state: string;
  host: string;
  ended_at: number | null;
  end_reason: string | null;
  status: string;
}

/** A row for each pair of a sandbox's metadata. */
export interface MetadataTable {
  sandbox_id: string;
  started_at: number;
  pair: string;
}

/** A row for each sandbox that a reservation claims. */
export interface ReservationTable {
  id: string;
  sandbox_id: string;
  team_id: string;
  cpus: number;
  memory_mib: number;
  expires_at: number;
}

/** `record` is JSON. */
export interface HostTable {
  name: string;
  revision: number;
  record: string;
}

/** How many sandboxes ran in one step of time, and how many started. `time` is in seconds since 1970. */
export interface LoadStep {
  time: number;
  running: number;
  started: number;
}

/** One figure of a team, a host or the fleet, in the `step` seconds from `time`. */
export interface StatTable {
  step: number;
  scope: string;
  time: number;
  name: string;
  value: number;
}

/** What the hosts last reported. One that no sandbox made has no team. */
export interface FailedUploadTable {
  snapshot_id: string;
  host: string;
  team_id: string | null;
  sandbox_id: string | null;
  error: string;
  failed_at: number;
}
