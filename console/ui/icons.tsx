import type { ReactNode } from 'react';

/** Strokes on a grid of 16. */
const PATHS = {
  overview: 'M2 2v12h12M5 10l3-4 2.5 2L14 4',
  sandboxes: 'M8 1.75l5.5 3v6.5l-5.5 3-5.5-3v-6.5zM2.5 4.75L8 7.75l5.5-3M8 7.75v6.5',
  templates: 'M8 2l6 3-6 3-6-3zM2 8l6 3 6-3M2 11l6 3 6-3',
  snapshots: 'M2 5h2.5l1-2h5l1 2H14v8H2zM8 6.75a2 2 0 100 4 2 2 0 000-4z',
  usage: 'M3 14V9M8 14V2M13 14V6',
  hosts: 'M2 2.5h12V7H2zM2 9h12v4.5H2zM4.5 4.75h.5M4.5 11.25h.5',
  teams:
    'M6 2.5a2.25 2.25 0 100 4.5 2.25 2.25 0 000-4.5zM1.5 13.5a4.5 4.5 0 019 0M11 3a2 2 0 010 4M12.5 9.75a4.5 4.5 0 012 3.75',
  keys: 'M5 8a3 3 0 100 6 3 3 0 000-6zM7.25 8.75L13.5 2.5M11.5 4.5l2 2',
  chevron: 'M6 3.5L10.5 8 6 12.5',
  external: 'M9 2.5h4.5V7M13.5 2.5L7 9M11.5 10v3.5h-9v-9H6',
  folder: 'M2 3.5h4l1.5 2H14V13H2z',
  file: 'M3.5 2h6l3 3v9h-9zM9.5 2v3h3',
  close: 'M4 4l8 8M12 4l-8 8',
};
export type IconName = keyof typeof PATHS;

export const Icon = ({ name }: { name: IconName }): ReactNode => (
  <svg className={`icon ${name}-icon`} viewBox="0 0 16 16" aria-hidden>
    <path d={PATHS[name]} />
  </svg>
);

export const Logo = (): ReactNode => (
  <span className="logo">
    <Icon name="sandboxes" />
  </span>
);
