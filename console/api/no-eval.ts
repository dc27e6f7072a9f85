// zod would otherwise try `new Function`, which the content security policy refuses. This must run before any schema.
import { z } from 'zod';

z.config({ jitless: true });
