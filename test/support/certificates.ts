import { execFileSync } from 'node:child_process';
import { X509Certificate } from 'node:crypto';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

/** Certificates in a temporary folder. */
export class Certificates {
  folder = mkdtempSync(join(tmpdir(), 'aenv-certificates-'));

  /** Without an `issuer` it signs itself. Any of them can issue others, unless it is a `leaf`. */
  make(name, { issuer, names = 'DNS:localhost', days = 30, leaf = false } = {}) {
    const [cert, key] = ['crt', 'key'].map((extension) => join(this.folder, `${name}.${extension}`));
    execFileSync(
      'openssl',
      [
        ...'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'.split(' '),
        ...['-subj', `/CN=${name}`, '-addext', `subjectAltName=${names}`, '-days', String(days)],
        ...(leaf ? ['-addext', 'basicConstraints=critical,CA:FALSE'] : []),
        ...(issuer ? ['-CA', issuer.cert, '-CAkey', issuer.key] : []),
        ...['-out', cert, '-keyout', key],
      ],
      { stdio: 'pipe' },
    );
    const pem = { cert: readFileSync(cert, 'utf8'), key: readFileSync(key, 'utf8') };
    return { cert, key, pem, serial: new X509Certificate(pem.cert).serialNumber };
  }

  remove() {
    rmSync(this.folder, { recursive: true, force: true });
  }
}
