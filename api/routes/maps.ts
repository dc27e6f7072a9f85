import { z } from 'zod';

const hasProtoKey = (value: unknown): boolean =>
  typeof value === 'object' &&
  value !== null &&
  (Object.hasOwn(value, '__proto__') || Object.values(value).some(hasProtoKey));

/** For what is or holds a `z.record`, which would drop the key `__proto__` without a word. */
export const withEveryKey = <T>(schema: z.ZodType<T>): z.ZodType<T> =>
  z.preprocess((value, context) => {
    if (hasProtoKey(value)) context.addIssue('must not have the key __proto__');
    return value;
  }, schema);
