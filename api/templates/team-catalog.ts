import { AenvError } from '../../domain/errors.ts';
import { isId } from '../../domain/names.ts';
import { type Caller, DEFAULT_TEAM_NAME, type Owned, ownerOf, type Team, teamIdOf } from '../../domain/teams.ts';
import { BASE_TEMPLATE, type Template, type TemplateReference } from '../../domain/template.ts';
import { BASE_TEMPLATE_ID, type Catalog, type ResolvedTemplate, templateIdOf, versionOf } from '../../store/catalog.ts';
import type { Keyring } from '../http/keyring.ts';

type Teams = Pick<Keyring, 'hasTeams' | 'knownTeam'>;

/** A template, or the place of one that does not exist yet. */
type Place = Pick<Template, 'id' | 'teamId'>;

const notYours = (team: string, what: string): AenvError =>
  new AenvError('forbidden', `${what} belongs to team ${team}, and only that team can change it; use another name.`);

/** A create that names an image gets such a template, whose name is the image's. */
const standsForImage = ({ name }: Pick<Template, 'name'>): boolean => name?.includes(':') === true;

/** A template as other teams see it: with no snapshot that was not made public, and no word of what it was made of. */
function publicView({ publicSnapshots = [], ...template }: Template, owner: Team): Template | undefined {
  const tags = template.tags
    .filter(({ build }) => build.sandboxId === undefined || publicSnapshots.includes(build.id))
    .map((entry) => ({
      ...entry,
      earlier: undefined,
      build: { ...entry.build, source: undefined, digest: undefined },
    }));
  if (tags.length === 0) return undefined;
  const { name, teamId } = template;
  if (standsForImage(template)) return { ...template, name: undefined, tags };
  return { ...template, name: teamId && name && !name.includes('/') ? `${owner.name}/${name}` : name, tags };
}

/** The catalog as one caller sees it: its team's templates, and then the public ones of other teams. */
export class TeamCatalog {
  readonly team: Team;
  /** What the team's records have. */
  readonly teamId: string | undefined;
  readonly #catalog: Catalog;
  readonly #teams: Teams;
  readonly #isRoot: boolean;

  constructor(catalog: Catalog, teams: Teams, { team, isRoot }: Pick<Caller, 'team' | 'isRoot'>) {
    this.team = team;
    this.teamId = ownerOf(team);
    this.#catalog = catalog;
    this.#teams = teams;
    this.#isRoot = isRoot;
  }

  owns({ teamId }: Owned): boolean {
    return teamId === this.teamId;
  }

  /** Without the team's own namespace. */
  localName(name: string): string {
    return name.startsWith(`${this.team.name}/`) ? name.slice(this.team.name.length + 1) : name;
  }

  /** With its namespace. The templates of teams other than these two come with theirs. */
  fullName({ name, teamId }: Owned & { name: string }): string {
    return name.includes('/') ? name : `${teamId === undefined ? DEFAULT_TEAM_NAME : this.team.name}/${name}`;
  }

  /** Of the team's template of that name, whether or not it exists. */
  idOf(name: string): string {
    return templateIdOf(this.localName(name), this.teamId);
  }

  findOwn(nameOrId: string): Promise<Template | undefined> {
    return this.#catalog.find(this.localName(nameOrId), this.teamId);
  }

  async find(nameOrId: string): Promise<Template | undefined> {
    if (nameOrId !== BASE_TEMPLATE) return (await this.findOwn(nameOrId)) ?? this.#findPublic(nameOrId);
    // Most creates ask for it, and they should not wait for two reads.
    const [own, shared] = await Promise.all([this.findOwn(nameOrId), this.#findPublic(nameOrId)]);
    return own ?? shared;
  }

  async resolve({ name, tag }: TemplateReference): Promise<ResolvedTemplate | undefined> {
    return versionOf(await this.find(name), tag);
  }

  /** Whether other teams can use it. */
  isShared(template: Template): boolean {
    return this.#teams.hasTeams && (template.public || template.id === BASE_TEMPLATE_ID);
  }

  mayChange(place: Place): boolean {
    return this.owns(place) && (place.id !== BASE_TEMPLATE_ID || this.#isRoot || !this.#teams.hasTeams);
  }

  requireChangeable(place: Place): void {
    if (this.mayChange(place)) return;
    if (!this.owns(place)) throw notYours(this.#teams.knownTeam(teamIdOf(place))?.name ?? '', 'That public template');
    throw new AenvError('forbidden', `Every team starts from ${BASE_TEMPLATE}, so only the root key can change it.`);
  }

  /** Whether a name is in `default`'s namespace, where no other team may add any. */
  isReserved(name: string): boolean {
    return this.teamId !== undefined && name.startsWith(`${DEFAULT_TEAM_NAME}/`);
  }

  /** Fails unless the caller may save a version under that name or id. Returns the team's template of it, if any. */
  async findForSaving(nameOrId: string): Promise<Template | undefined> {
    if (this.isReserved(nameOrId)) throw notYours(DEFAULT_TEAM_NAME, `The namespace ${DEFAULT_TEAM_NAME}`);
    const own = await this.findOwn(nameOrId);
    if (own && standsForImage(own)) {
      throw new AenvError('conflict', `${nameOrId} stands for the image ${own.name}; use another name.`);
    }
    const found = own ?? (await this.#findPublic(nameOrId));
    // A team may have a template of the name that one of `default`'s has.
    const isTaken = found && (own !== undefined || found.id !== templateIdOf(nameOrId));
    this.requireChangeable(isTaken ? found : { id: this.idOf(nameOrId), teamId: this.teamId });
    return own;
  }

  async #findPublic(nameOrId: string): Promise<Template | undefined> {
    if (!this.#teams.hasTeams || this.localName(nameOrId) !== nameOrId) return undefined;
    const [namespace = '', name] = nameOrId.split('/');
    const named = name === undefined ? undefined : this.#teams.knownTeam(namespace);
    if (name && named?.name === namespace) return this.#ifPublic(await this.#catalog.find(name, ownerOf(named)));
    const byId = isId(nameOrId) ? this.#ifPublic(await this.#catalog.get(nameOrId)) : undefined;
    if (byId !== undefined || this.teamId === undefined) return byId;
    return this.#ifPublic(await this.#catalog.get(templateIdOf(nameOrId)));
  }

  #ifPublic(template: Template | undefined): Template | undefined {
    if (!template || !this.isShared(template)) return undefined;
    const owner = this.#teams.knownTeam(teamIdOf(template));
    return owner && publicView({ ...template, public: true }, owner);
  }
}
