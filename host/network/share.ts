/** How many of something a guest may hold. Once the host has `crowdedAt`, the rest is for guests that hold few. */
export interface Share {
  each: number;
  crowdedAt: number;
  eachWhenCrowded: number;
}

/** Whether a guest that holds `own` may have one more, so that a few guests cannot take what the others need. */
export const isWithinShare = ({ each, crowdedAt, eachWhenCrowded }: Share, own: number, all: number): boolean =>
  own < (all < crowdedAt ? each : eachWhenCrowded);
