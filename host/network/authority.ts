import {
  createECDH,
  createHash,
  createPrivateKey,
  createPublicKey,
  generateKeyPairSync,
  type KeyObject,
  randomBytes,
  sign,
  X509Certificate,
} from 'node:crypto';
import type { ClusterSecret } from '../../domain/secrets.ts';
import * as der from '../../util/der.ts';

const DAY_MS = 24 * 3600 * 1000;
/** Snapshots keep the certificate, so it has to outlast them. */
const AUTHORITY_VALIDITY = [new Date('2020-01-01Z'), new Date('2120-01-01Z')];

const ECDSA_WITH_SHA256 = der.sequence(der.oid('1.2.840.10045.4.3.2'));
const VERSION_3 = der.explicit(0, der.integer(Buffer.from([2])));
const COMMON_NAME = der.oid('2.5.4.3');
const SERVER_AUTH = der.oid('1.3.6.1.5.5.7.3.1');
const DNS_NAME = 2;

const EXTENSIONS = {
  subjectKeyIdentifier: '2.5.29.14',
  keyUsage: '2.5.29.15',
  subjectAltName: '2.5.29.17',
  basicConstraints: '2.5.29.19',
  authorityKeyIdentifier: '2.5.29.35',
  extendedKeyUsage: '2.5.29.37',
};
const CRITICAL = ['keyUsage', 'basicConstraints'];
const KEY_USAGE = { signing: der.bits(Buffer.from([0x80]), 7), certifying: der.bits(Buffer.from([0x06]), 1) };

interface Party {
  name: Buffer;
  publicKey: Buffer;
  keyId: Buffer;
}

function partyOf(key: KeyObject, title: string): Party {
  const publicKey = createPublicKey(key).export({ type: 'spki', format: 'der' });
  const keyId = createHash('sha256').update(publicKey).digest().subarray(0, 20);
  // Clients find an issuer by name, and a guest may come to trust those of two fleets.
  const commonName = der.text(`${title} ${keyId.toString('hex', 0, 8)}`);
  return { name: der.sequence(der.set(der.sequence(COMMON_NAME, commonName))), publicKey, keyId };
}

function derivedKey(secret: ClusterSecret): KeyObject {
  // With a first byte of zero, it is below the order of the curve.
  const scalar = Buffer.from(secret.token('authority', ''), 'hex').fill(0, 0, 1);
  const curve = createECDH('prime256v1');
  curve.setPrivateKey(scalar);
  const point = curve.getPublicKey();
  const [d, x, y] = [scalar, point.subarray(1, 33), point.subarray(33)].map((bytes) => bytes.toString('base64url'));
  return createPrivateKey({ format: 'jwk', key: { kty: 'EC', crv: 'P-256', d, x, y } });
}

/**
 * Certifies the names whose TLS a host ends. Its key is derived from the cluster secret and never stored, so every host
 * of a fleet is the same authority, and a guest's trust survives a move.
 */
export class Authority {
  /** PEM. Each process signs its own, and they differ only in that signature. */
  readonly certificate: string;
  readonly #key: KeyObject;
  readonly #self: Party;
  readonly #server: Party;
  readonly #serverKey: string;

  constructor(secret: ClusterSecret) {
    this.#key = derivedKey(secret);
    this.#self = partyOf(this.#key, 'aenv header rules');
    this.certificate = this.#certify(this.#self, this.#self.keyId, AUTHORITY_VALIDITY, {
      basicConstraints: der.sequence(der.TRUE),
      keyUsage: KEY_USAGE.certifying,
    });
    const { privateKey } = generateKeyPairSync('ec', { namedCurve: 'prime256v1' });
    this.#server = partyOf(privateKey, 'aenv host');
    this.#serverKey = privateKey.export({ type: 'pkcs8', format: 'pem' }).toString();
  }

  /** Some lines of the certificate, which are the same whichever process signed it. */
  get mark(): string {
    // The first line has the length, and these go on to beyond the public key.
    return this.certificate.split('\n').slice(2, 7).join('\n');
  }

  /** Whether a PEM bundle has the certificate. */
  isIn(bundle: string): boolean {
    return bundle.includes(this.mark);
  }

  /** What a TLS server needs for that name. */
  identityFor(name: string): { cert: string; key: string } {
    const validity = [-1, 7].map((days) => new Date(Date.now() + days * DAY_MS));
    const cert = this.#certify(this.#server, randomBytes(16), validity, {
      basicConstraints: der.sequence(),
      keyUsage: KEY_USAGE.signing,
      extendedKeyUsage: der.sequence(SERVER_AUTH),
      subjectAltName: der.sequence(der.implicit(DNS_NAME, Buffer.from(name))),
    });
    return { cert, key: this.#serverKey };
  }

  /** RFC 5280, section 4.1. Python's strict checks want both key identifiers. */
  #certify(
    subject: Party,
    serial: Buffer,
    validity: Date[],
    own: Partial<Record<keyof typeof EXTENSIONS, Buffer>>,
  ): string {
    const values: Partial<Record<string, Buffer>> = {
      ...own,
      subjectKeyIdentifier: der.octets(subject.keyId),
      authorityKeyIdentifier: der.sequence(der.implicit(0, this.#self.keyId)),
    };
    const extensions = Object.entries(EXTENSIONS).flatMap(([name, id]) => {
      const value = values[name];
      return value
        ? [der.sequence(der.oid(id), ...(CRITICAL.includes(name) ? [der.TRUE] : []), der.octets(value))]
        : [];
    });
    const signed = der.sequence(
      VERSION_3,
      der.integer(Buffer.from([1, ...serial.subarray(0, 15)])),
      ECDSA_WITH_SHA256,
      this.#self.name,
      der.sequence(...validity.map(der.time)),
      subject.name,
      subject.publicKey,
      der.explicit(3, der.sequence(...extensions)),
    );
    const certificate = der.sequence(signed, ECDSA_WITH_SHA256, der.bits(sign('sha256', signed, this.#key)));
    return new X509Certificate(certificate).toString();
  }
}
