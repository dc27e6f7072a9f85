import { WorkflowExecutionAlreadyStartedError } from '@temporalio/common';
import { executeChild, ParentClosePolicy, uuid4 } from '@temporalio/workflow';
import type { Conversion, ImageQuery, ImageRef, SealedImage } from '../../activities/images.ts';
import { type ImageLayer, shortDigest } from '../../domain/images/image.ts';
import { detailsOf } from '../../domain/labels.ts';
import type { Layer } from '../../domain/layer.ts';
import { askHost } from '../calls.ts';
import { anyWorker, askAnyHost } from './any-worker.ts';

const titleOf = ({ source }: Conversion): string =>
  source ? `Convert layer ${shortDigest(source.digest)}` : 'Make an empty file system';

const conversionDetails = ({ origin, source, parent, buildId }: Conversion): string =>
  detailsOf({
    Image: 'image' in origin ? origin.image : 'an uploaded archive',
    Layer: source?.digest,
    Bytes: source?.size,
    'Layers below it': parent.length,
    'Begun by build': buildId,
  });

/** Asks an image's registry what its name stands for. Undefined if that is still the query's `knownRoot`. */
export function inspectImage(query: ImageQuery): Promise<SealedImage | undefined> {
  return askAnyHost('Read the manifest', (h) => h.inspectImage(query));
}

/** Converts one layer above one parent, and stores it. Its id stands for both, so pulls that need it at once share it. */
export function convertLayer({ host, ...conversion }: Conversion & { host: string }): Promise<Layer> {
  const layerId = uuid4();
  return askHost(host, titleOf(conversion), (h) => h.convertLayer({ ...conversion, layerId }));
}

/** Returns nothing if another build was at it. That may have failed for a reason of its own, so look again. */
async function convertOrWait(host: string, conversion: Conversion): Promise<Layer | undefined> {
  const workflowId = conversion.workflowId ?? conversion.name;
  try {
    return await executeChild(convertLayer, {
      workflowId,
      args: [{ ...conversion, host }],
      staticSummary: titleOf(conversion),
      staticDetails: conversionDetails(conversion),
      parentClosePolicy: ParentClosePolicy.ABANDON,
      cancellationType: 'ABANDON',
    });
  } catch (error) {
    if (!(error instanceof WorkflowExecutionAlreadyStartedError)) throw error;
  }
  await anyWorker('Wait for another pull of the same layer').awaitWorkflow({ workflowId });
  return undefined;
}

/** The stored layers of a stage's or a drive's image. */
export async function pullLayers(host: string, ref: ImageRef, sources: ImageLayer[]): Promise<Layer[]> {
  let done: Layer[] = [];
  while (done.length < Math.max(sources.length, 1)) {
    const request = { ...ref, sources, done };
    const { layers, next } = await askHost(host, 'Look for converted layers', (h) => h.findLayers(request));
    const converted = next && (await convertOrWait(host, next));
    done = converted ? [...layers, converted] : layers;
  }
  return done;
}
