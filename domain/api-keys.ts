import { z } from 'zod';
import { Format } from './record.ts';
import { Team, TeamId, TeamName } from './teams.ts';

/** The name of the key from the settings. No added key can have it. */
export const ROOT_KEY = '(root)';

export const KeyName = z
  .string()
  .regex(
    /^[a-zA-Z0-9][\w.@-]{0,63}$/,
    'must be up to 64 letters, digits, "-", "_", "." and "@", from a letter or digit',
  );

/** `hint` is the key's first characters, by which a person can recognise it. */
const Key = z.object({ name: KeyName, hint: z.string(), createdAt: z.iso.datetime() });

/** An item of `GET /keys`. */
export const KeyView = Key.extend({ team: TeamName, readOnly: z.boolean() });
export type KeyView = z.infer<typeof KeyView>;

/** The answer to `POST /keys`, which is the only time that the key is shown. */
export const NewKey = KeyView.extend({ key: z.string() });
export type NewKey = z.infer<typeof NewKey>;

/** `GET /whoami`. */
export const Identity = z.object({
  key: z.string().describe("The key's name"),
  team: TeamName,
  teamID: TeamId,
  isRoot: z.boolean(),
  readOnly: z.boolean(),
  teams: z.array(z.object({ teamID: TeamId, name: TeamName })).describe('Those that it may act for'),
  seesHosts: z.boolean().describe('Whether it may call /nodes'),
});
export type Identity = z.infer<typeof Identity>;

const StoredKey = Key.extend({ sha256: z.hash('sha256'), teamId: TeamId.optional(), readOnly: z.boolean().optional() });
export type StoredKey = z.infer<typeof StoredKey>;

/** The keys that were added, and their teams. One record, so that it is one read, and no key outlives its team. */
export const KeysRecord = z.object({ format: Format, keys: z.array(StoredKey), teams: z.array(Team).optional() });
export type KeysRecord = z.infer<typeof KeysRecord>;
