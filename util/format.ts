const scaled = (value: number, units: [name: string, size: number][]): string => {
  const [name, size] = units.findLast(([, from]) => value >= from) ?? units[0] ?? ['', 1];
  return `${Number((value / size).toFixed(1))} ${name}`;
};

export const formatBytes = (bytes: number): string =>
  scaled(
    bytes,
    ['B', 'KiB', 'MiB', 'GiB', 'TiB'].map((name, power) => [name, 1024 ** power]),
  );

export const formatDuration = (ms: number): string =>
  scaled(ms, Object.entries({ ms: 1, s: 1_000, min: 60_000, h: 3_600_000, d: 86_400_000 }));
