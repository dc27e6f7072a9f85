// Writes the few ASN.1 values that a certificate needs, in DER (X.690).

function element(tag: number, ...parts: Uint8Array[]): Buffer {
  const content = Buffer.concat(parts);
  const { length } = content;
  const size = length < 0x80 ? [length] : length < 0x100 ? [0x81, length] : [0x82, length >> 8, length & 0xff];
  return Buffer.concat([Buffer.from([tag, ...size]), content]);
}

export const TRUE = element(0x01, Buffer.from([0xff]));

/** The first of `bytes` must be from 1 to 127. */
export const integer = (bytes: Uint8Array): Buffer => element(0x02, bytes);

export const bits = (bytes: Uint8Array, unusedBits = 0): Buffer => element(0x03, Buffer.from([unusedBits]), bytes);

export const octets = (bytes: Uint8Array): Buffer => element(0x04, bytes);

export function oid(dotted: string): Buffer {
  const [first = 0, second = 0, ...others] = dotted.split('.').map(Number);
  const base128 = (value: number, more = 0): number[] => [
    ...(value >= 0x80 ? base128(value >> 7, 0x80) : []),
    (value & 0x7f) | more,
  ];
  return element(0x06, Buffer.from([first * 40 + second, ...others].flatMap((value) => base128(value))));
}

export const text = (value: string): Buffer => element(0x0c, Buffer.from(value));

/** RFC 5280 wants the form with a two-digit year until 2049. */
export function time(date: Date): Buffer {
  const digits = Buffer.from(date.toISOString().replace(/[-:T]|\.\d+/g, ''));
  return date.getUTCFullYear() < 2050 ? element(0x17, digits.subarray(2)) : element(0x18, digits);
}

export const sequence = (...items: Uint8Array[]): Buffer => element(0x30, ...items);

export const set = (item: Uint8Array): Buffer => element(0x31, item);

/** `[number] IMPLICIT`, around the content of a primitive value. */
export const implicit = (number: number, content: Uint8Array): Buffer => element(0x80 | number, content);

/** `[number] EXPLICIT`, around a whole value. */
export const explicit = (number: number, value: Uint8Array): Buffer => element(0xa0 | number, value);
