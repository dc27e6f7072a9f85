import { expect, test } from 'vitest';
import { listenersIn } from '../../host/ports/listening.ts';

test("a guest's listeners are told once each, without its connections and without the agent", () => {
  const table = `  sl  local_address rem_address   st tx_queue rx_queue
   0: 00000000:C33E 00000000:0000 0A 00000000:00000000
   1: 0100007F:1F90 00000000:0000 0A 00000000:00000000
   2: 1500FEA9:0050 1600FEA9:D431 01 00000000:00000000
   0: 00000000000000000000000000000000:1F90 00000000000000000000000000000000:0000 0A 00000000:00000000
1000: 00000000000000000000000001000000:0016 00000000000000000000000000000000:0000 0A 00000000:00000000
<script>: 00000000:0001 00000000:0000 0A `;
  expect(listenersIn(table)).toEqual([22, 8080]);
});
