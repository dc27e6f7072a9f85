// The guests' network on a host whose firewall other software changes.
import { rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { AGENT_PORT, GUEST_NETWORK } from '../../domain/guest.ts';
import { parseRange } from '../../util/address-range.ts';
import { DOCKER_RULES, iptablesPrograms, UFW_RULES } from '../support/iptables.ts';
import { Namespace, NetworkHost } from '../support/network-host.ts';
import { HOST, PRIVATE, PUBLIC } from '../support/outside.ts';

const HOME = 'home';
const REFUSED = 'status 7';
const SILENCE = 'status 28';
const POLL = { interval: 250 };

async function serving(...paths) {
  const host = await NetworkHost.create(...paths);
  await host.call('start', HOME);
  return { host, guest: await host.addGuest(HOME) };
}

async function untilOnline(guest) {
  await expect.poll(() => guest.curl(PUBLIC, 1), POLL).toBe(HOST);
  await expect.poll(() => guest.resolve('a.test'), POLL).toBe(PUBLIC);
}

const warningsOf = async (host) =>
  (await host.call('doctor', HOME)).flatMap(({ status, text }) => (status === 'ok' ? [] : text));

describe('after a flush', () => {
  test('a guest reaches nothing of the host or its neighbours, and nothing reaches it but the host', async () => {
    const host = await NetworkHost.create();
    await host.sh('echo 1 > /proc/sys/net/ipv4/ip_forward');
    await host.call('start', HOME, { allowedRanges: [parseRange('10.0.0.0/8')] });
    const [guest, other] = [await host.addGuest(HOME), await host.addGuest(HOME)];
    expect([await guest.curl(`${HOST}:9000`), await guest.curl(other.agent)]).toEqual([REFUSED, REFUSED]);
    // Without a server nothing is restored, so this is the gap.
    await host.call('detach', HOME);
    const gained = '192.0.2.77';
    await host.sh(`nft flush ruleset; ip address add ${gained}/32 dev outside`);
    await host.outside.sh(`ip route add default via ${HOST}`);

    for (const address of [HOST, gained, GUEST_NETWORK.gateway]) await guest.sendDatagram(address, 9000);
    await guest.sendDatagram(other.slot.address, AGENT_PORT);
    await guest.sendDatagram(PRIVATE, 8080);
    await host.outside.sendDatagram(other.slot.address, AGENT_PORT);
    const targets = [`${HOST}:9000`, `${gained}:9000`, GUEST_NETWORK.gateway, `${GUEST_NETWORK.gateway}:9000`];
    const answers = await Promise.all([...targets, other.agent, PRIVATE].map((target) => guest.curl(target, 1)));
    for (const answer of answers) expect(answer).toBeOneOf([REFUSED, SILENCE]);
    expect(await host.call('visits')).toBe(0);
    expect([await host.curl(other.agent), await host.curl(`${PUBLIC}/datagrams`)]).toEqual(['0', '0']);
    expect(await warningsOf(host)).toEqual([expect.stringMatching(/table aenv_\w+ is gone/)]);
  });

  test(
    'outbound access and DNS return by themselves, also when only a chain was emptied',
    { tags: ['full'] },
    async () => {
      const { host, guest } = await serving();
      const [table] = /aenv_\w+/.exec(await host.sh('nft list tables'));
      for (const what of ['ruleset', `table inet ${table}`, `chain inet ${table} prerouting`]) {
        await host.sh(`nft flush ${what}`);
        await untilOnline(guest);
      }
      expect(await warningsOf(host)).toEqual([]);
      expect(await host.call('log')).toContainEqual(expect.stringContaining('is restored'));
    },
  );

  test('rules that cannot be restored are a problem until they are', { tags: ['full'] }, async () => {
    const { host, guest } = await serving();
    expect(await host.call('problem', HOME)).toBeUndefined();
    await host.sh('nft flush ruleset');
    writeFileSync(join(host.bin, 'nft'), '#!/bin/sh\necho out of order >&2; exit 1', { mode: 0o755 });
    await expect.poll(() => host.call('problem', HOME), POLL).toMatch(/cannot be restored.*out of order/);
    rmSync(join(host.bin, 'nft'));
    await expect.poll(() => host.call('problem', HOME), POLL).toBeUndefined();
    await untilOnline(guest);
  });

  test('a machine that was adopted from the last release is isolated too', async () => {
    const { host, guest } = await serving();
    await host.call('detach', HOME);
    const { address: inside, gateway } = GUEST_NETWORK;
    const released = `flush ruleset
      table ip aenv {
        chain prerouting {
          type filter hook prerouting priority raw;
          iifname "tap0" ip daddr ${gateway} ip daddr set 10.200.0.1
          iifname "uplink" ip daddr ${guest.slot.address} ip daddr set ${inside}
        }
        chain postrouting {
          type filter hook postrouting priority raw;
          oifname "uplink" ip saddr set ${guest.slot.address}
          oifname "tap0" ip saddr 10.200.0.1 ip saddr set ${gateway}
        }
      }\n`;
    await guest.vmm.sh('nft -f -', released);
    await host.sh('nft flush ruleset');
    expect(await guest.curl(`${HOST}:9000`)).toBe('the host');

    await host.call('start', HOME);
    await host.call('adopt', HOME, guest.slot.index, guest.vmm.pid);
    await untilOnline(guest);
    await host.call('detach', HOME);
    await host.sh('nft flush ruleset');
    expect(await guest.curl(`${HOST}:9000`, 1)).toBe(SILENCE);
  });

  test("the name relay dials no closed address, whether or not the host's rules would stop it", async () => {
    const { host, guest } = await serving();
    await host.call('enforce', guest.slot.index, { allowInternetAccess: false, allowOut: ['*.test'] });
    // A flush may fall between a guest's request and the dial. This counts what the relay sends, ahead of those rules.
    await host.sh(`nft 'add table ip other; add chain ip other out { type filter hook output priority raw; }
      add rule ip other out ip saddr 10.200.0.0 tcp dport 80 counter'`);
    const ask = (kind) => guest.curl(`-H 'Host: ${kind}.test' ${PUBLIC}/self`);
    for (const kind of ['host', 'loopback', 'private']) expect(await ask(kind)).toBe('status 56');
    expect(await host.sh('nft list table ip other')).toContain('packets 0 ');
    expect(await ask('public')).toBe(PUBLIC);
  });
});

describe('forwarding', { tags: ['full'] }, () => {
  const SETTINGS = 'cd /proc/sys/net/ipv4; grep . ip_forward conf/outside/forwarding conf/lan/forwarding; ip rule';

  /** A second network. Gives a function that says whether the host routes from it to the first. */
  async function addLan(host) {
    const lan = await Namespace.of(['unshare', '--net', 'sh', '-c', 'echo; exec cat']);
    await host.sh(`ip link add lan type veth peer eth0 netns ${lan.pid}
      ip address add 192.0.2.1/24 dev lan; ip link set lan up`);
    await lan.sh('ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up; ip route add default via 192.0.2.1');
    await host.outside.sh(`ip route add default via ${HOST}`);
    return Object.assign(lan, { isRouted: async () => (await lan.curl(PUBLIC, 1)) === '192.0.2.2' });
  }

  test('stays off for all but guests through a flush and a restart, until the last home stops', async () => {
    const host = await NetworkHost.create();
    const lan = await addLan(host);
    const untouched = await host.sh(SETTINGS);
    await host.call('start', HOME);
    await host.call('start', 'second');
    const guest = await host.addGuest('second');
    expect(await lan.isRouted()).toBe(false);

    await host.call('detach', HOME);
    await host.call('detach', 'second');
    await host.sh('nft flush ruleset');
    expect(await lan.isRouted()).toBe(false);
    await host.call('start', HOME);
    await host.call('start', 'second');
    await host.call('adopt', 'second', guest.slot.index, guest.vmm.pid);
    await host.call('stop', HOME);
    expect([await lan.isRouted(), await guest.curl(PUBLIC)]).toEqual([false, HOST]);
    await host.call('stop', 'second');
    expect(await host.sh(SETTINGS)).toBe(untouched);
  });

  test("follows the host's owner, and reaches a network that comes later, with strict reverse path checks", async () => {
    const { host, guest } = await serving();
    await host.sh('echo 1 > /proc/sys/net/ipv4/conf/all/rp_filter');
    const lan = await addLan(host);
    await Namespace.of([
      ...['nsenter', `--net=/proc/${lan.pid}/ns/net`, process.execPath, '-e'],
      "require('http').createServer((req, res) => res.end('lan')).listen(80, console.log)",
    ]);
    await expect.poll(() => guest.curl('192.0.2.2', 1), POLL).toBe('lan');
    expect(await lan.isRouted()).toBe(false);

    // As Docker does when it starts, and as the last release left it.
    await host.sh('echo 1 > /proc/sys/net/ipv4/ip_forward');
    await expect.poll(lan.isRouted, POLL).toBe(true);
    await host.sh('echo 0 > /proc/sys/net/ipv4/ip_forward');
    await untilOnline(guest);
    expect(await lan.isRouted()).toBe(false);
    await host.sh('echo 1 > /proc/sys/net/ipv4/ip_forward');
    await host.call('stop', HOME);
    expect(await lan.isRouted()).toBe(true);
  });

  test('leaves the host reachable when its local table is looked up last, as beside a VRF', async () => {
    const host = await NetworkHost.create();
    const lan = await addLan(host);
    await host.sh('ip rule add priority 32765 lookup local; ip rule delete priority 0');
    await host.call('start', HOME);
    expect([await lan.curl('192.0.2.1:9000', 2), await lan.isRouted()]).toEqual(['the host', false]);
  });

  test("returns for a home's guests when another home has turned the uplinks on first", async () => {
    const host = await NetworkHost.create();
    await host.sh('echo 1 > /proc/sys/net/ipv4/ip_forward');
    await host.call('start', HOME);
    const guest = await host.addGuest(HOME);
    await host.call('detach', HOME);
    await host.sh('echo 0 > /proc/sys/net/ipv4/ip_forward');
    await host.call('start', 'second');
    await host.call('start', HOME);
    expect(await guest.curl(PUBLIC, 2)).toBe(HOST);
  });
});

test("clouds' platform addresses are closed in the rules of the host and of each machine", async () => {
  const { host, guest } = await serving();
  for (const place of [host, guest.vmm]) {
    const [, closed] = /ip daddr \{([^}]*)\} goto refuse/.exec(await place.sh('nft list ruleset'));
    const wanted = [
      '169.254.0.0/16',
      '100.64.0.0/10',
      '192.0.0.0/24',
      '168.63.129.16',
      '161.26.0.0/16',
      '166.8.0.0/14',
    ];
    expect(closed.trim().split(/,\s+/)).toEqual(expect.arrayContaining(wanted));
  }
});

describe('beside another firewall', { tags: ['full'] }, () => {
  test.each(['nft', 'legacy'])("guests work under Docker's and ufw's rules in iptables-%s", async (backend) => {
    const iptables = `iptables-${backend}`;
    const host = await NetworkHost.create(await iptablesPrograms());
    await host.sh(`${iptables}-restore`, DOCKER_RULES);
    expect(await warningsOf(host)).toEqual([]);
    await host.call('start', HOME);
    const guest = await host.addGuest(HOME);
    expect(await guest.curl(PUBLIC)).toBe(HOST);

    await host.call('detach', HOME);
    await host.sh(`${iptables}-restore`, UFW_RULES);
    const untouched = await host.sh(`${iptables} -S`);
    expect(await warningsOf(host)).toEqual([expect.stringContaining(`${iptables} lacks the rules`)]);
    await host.call('start', HOME);
    await host.call('adopt', HOME, guest.slot.index, guest.vmm.pid);
    // As `ufw reload` does.
    await host.sh(`${iptables}-restore`, UFW_RULES);
    await untilOnline(guest);
    expect([await host.curl(guest.agent), await guest.curl(`${HOST}:9000`)]).toEqual(['0', REFUSED]);
    const added = (await host.sh(`${iptables} -S`)).split('\n').filter((line) => !untouched.includes(line));
    expect(added).toEqual(Array(4).fill(expect.stringMatching(/^-A \w+ -[io] aenv\w{5}\+ -j ACCEPT$/)));
    expect([await warningsOf(host), await host.call('log')]).toEqual([[], []]);

    await host.call('stop', HOME);
    expect(await host.sh(`${iptables} -S`)).toBe(untouched);
  });

  test('each chain that blocks guests is named at start and by the doctor, with a remedy that works', async () => {
    const host = await NetworkHost.create();
    const rules = `table inet own {
      chain in { type filter hook input priority 0; policy drop; iifname "lo" accept; ct state established accept; }
      chain last { counter reject; }
      chain through { type filter hook forward priority 0; tcp dport 22 accept; jump last; }
      chain out { type filter hook output priority 0; tcp dport 25 drop; }
    }\n`;
    await host.sh('nft -f -', rules);
    await host.call('start', HOME);
    const guest = await host.addGuest(HOME);
    expect([await guest.curl(PUBLIC, 1), await guest.resolve('a.test')]).toEqual([SILENCE, 'ETIMEOUT']);
    const warnings = await warningsOf(host);
    expect(warnings.map((text) => /chain (\w+) of/.exec(text)[1])).toEqual(['in', 'through']);
    expect(await host.call('log')).toEqual(warnings);

    for (const text of warnings) await host.sh(/`(.*)`/.exec(text)[1]);
    await untilOnline(guest);
    expect(await warningsOf(host)).toEqual([]);
  });

  test("firewalld is named until guests' links are in a zone that accepts", async () => {
    const host = await NetworkHost.create();
    const rules = `table inet firewalld {
      chain filter_FWD_trusted { accept; }
      chain filter_FWD_public { reject with icmpx admin-prohibited; }
      chain filter_FORWARD_ZONES { goto filter_FWD_public; }
      chain filter_FORWARD {
        type filter hook forward priority filter + 10; policy accept;
        ct state { established, related } accept
        ct status dnat accept
        jump filter_FORWARD_ZONES
        reject with icmpx admin-prohibited
      }
    }\n`;
    await host.sh('nft -f -', rules);
    expect(await warningsOf(host)).toEqual([expect.stringContaining('--zone=trusted --add-interface=aenv+')]);
    await host.sh(`nft 'insert rule inet firewalld filter_FORWARD_ZONES iifname "aenv*" goto filter_FWD_trusted'`);
    expect(await warningsOf(host)).toEqual([]);
  });
});

test('under a policy of names, only those names resolve, and no other reaches the resolver', async () => {
  const { host, guest } = await serving();
  const policy = { denyOut: ['0.0.0.0/0'], allowOut: ['api.test', '*.wild.test'] };
  await host.call('enforce', guest.slot.index, policy);
  const answers = [];
  for (const name of ['API.test', 'a.wild.test', 'secret.else.test']) answers.push(await guest.resolve(name));
  expect(answers).toEqual([PUBLIC, PUBLIC, 'ENOTFOUND']);
  expect((await host.call('outside')).queries).toBe(2);
  await host.call('enforce', guest.slot.index, { ...policy, allowOut: ['api.test', '8.8.8.8'] });
  expect(await guest.resolve('else.test')).toBe(PUBLIC);
});
