import type { ReactNode } from 'react';
import { formatBytes } from '../../../util/format.ts';
import { route } from '../../api/client.ts';
import { useRead } from '../../api/hooks.ts';
import { Download } from '../../ui/download.tsx';
import { Empty, Loaded } from '../../ui/states.tsx';
import { TextBlock } from '../../ui/values.tsx';

const SHOWN_BYTES = 256 * 1024;

export interface Place {
  id: string;
  /** Absent for now. */
  step?: number;
  path: string;
}

/** The start of a file. `text` is absent if that is not UTF-8. */
async function startOf(response: Response): Promise<{ size: number; text?: string }> {
  const size = Number(response.headers.get('content-length'));
  const [reader, decoder] = [response.body?.getReader(), new TextDecoder('utf-8', { fatal: true })];
  let text = '';
  try {
    for (let left = SHOWN_BYTES; left > 0;) {
      const bytes = (await reader?.read())?.value?.subarray(0, left);
      if (!bytes) break;
      left -= bytes.length;
      try {
        text += decoder.decode(bytes, { stream: true });
      } catch {
        return { size };
      }
    }
    return text.includes('\0') ? { size } : { size, text };
  } finally {
    void reader?.cancel().catch(() => undefined);
  }
}

export function FileView({ id, step, path }: Place): ReactNode {
  const from = step === undefined ? route`/sandboxes/${id}/files` : route`/sandboxes/${id}/steps/${step}/files`;
  const query = { path };
  const result = useRead([from, path], async (api, signal) => startOf(await api.fetch(from, { query, signal })), {
    mode: 'costly',
  });
  return (
    <Loaded result={result} waiting="Reading the disk…">
      {({ size, text }) => (
        <div className="padded">
          <div className="row">
            <Download name={path.split('/').at(-1) ?? 'file'} path={from} call={{ query }}>
              Download
            </Download>
            <span className="muted">
              {formatBytes(size)}
              {text && size > SHOWN_BYTES && `, of which the first ${formatBytes(SHOWN_BYTES)} are shown`}
            </span>
          </div>
          {text ? (
            <TextBlock label="The file" text={text} />
          ) : (
            <Empty title={text === '' ? 'It is empty' : 'It is not text'} />
          )}
        </div>
      )}
    </Loaded>
  );
}
