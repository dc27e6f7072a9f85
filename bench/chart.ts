// Draws the results of `npm run bench -- --json <file>`: node bench/chart.ts <file> > docs/performance.svg
import { readFileSync } from 'node:fs';

// The growth rows are on another scale, and the console's are too many.
const isDrawn = ({ name, atMost }) => atMost !== undefined && !/^(growth|console)/.test(name);
const rows = JSON.parse(readFileSync(process.argv[2], 'utf8')).filter(isDrawn);
const [LEFT, WIDTH, ROW, TOP] = [150, 500, 26, 44];
const largest = Math.ceil(Math.max(...rows.flatMap(({ ratio, atMost }) => [ratio, atMost])) * 2) / 2;
const x = (ratio) => Math.round(LEFT + (WIDTH * ratio) / largest);
const bottom = TOP + ROW * rows.length;

const bars = rows.flatMap(({ name, ratio, atMost }, index) => {
  const y = TOP + ROW * index;
  return [
    `<text x="${LEFT - 8}" y="${y + 14}" text-anchor="end">${name}</text>`,
    `<rect x="${LEFT}" y="${y + 2}" width="${x(ratio) - LEFT}" height="16" fill="${ratio > atMost ? '#d9822b' : '#3b7dd8'}"/>`,
    `<path d="M${x(atMost)} ${y - 1}v22" stroke="#000" stroke-width="2"/>`,
    `<text x="${x(Math.max(ratio, atMost)) + 8}" y="${y + 14}">${ratio}</text>`,
  ];
});

console.log(
  [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 ${bottom + 26}" font-family="sans-serif" font-size="13">`,
    '<rect width="100%" height="100%" fill="#fff"/>',
    `<text x="16" y="22" font-weight="bold">Ratio to the baseline, at p50. Lower is better; the black mark is the target.</text>`,
    `<path d="M${x(1)} ${TOP - 6}V${bottom}" stroke="#888" stroke-dasharray="4"/>`,
    `<text x="${x(1)}" y="${bottom + 16}" text-anchor="middle" fill="#555">the baseline</text>`,
    ...bars,
    '</svg>',
  ].join('\n'),
);
