import { createHash } from 'node:crypto';

/** A stream of choices that follows from its name. */
export class Random {
  #count = 0;

  constructor(name) {
    this.name = name;
  }

  /** From `least` to `most`, both included. */
  between(least, most) {
    const bits = createHash('sha256').update(`${this.name} ${this.#count++}`).digest().readUIntBE(0, 6);
    return least + (bits % (most - least + 1));
  }

  /** Undefined if there are no items. */
  pick(items) {
    return items.length === 0 ? undefined : items[this.between(0, items.length - 1)];
  }

  /** Each name as often as its `weight` says, in a random order. */
  deck(table) {
    const cards = Object.entries(table).flatMap(([name, { weight }]) => Array(weight).fill(name));
    return Array.from({ length: cards.length }, () => cards.splice(this.between(0, cards.length - 1), 1)[0]);
  }
}
