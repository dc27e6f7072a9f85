/** The tables as the last migration leaves them. Every integer is a number, and SQLite has no booleans. */
export interface Tables {
  meta: MetaTable;
  stored_objects: StoredObjectTable;
  sandboxes: SandboxTable;
  sandbox_metadata: MetadataTable;
  hosts: HostTable;
  reservations: ReservationTable;
  team_load: LoadStep & { team_id: string };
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
