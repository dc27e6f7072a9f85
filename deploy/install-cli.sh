#!/bin/sh
# Installs one version of aenv beside the others, and makes it the `aenv` command. docs/install.md has the details.
set -eu

usage() {
  cat <<'END'
usage: install-cli.sh --version <x.y.z> [--from <source>] [--prefix <folder>] [--no-switch]

  --from       A git URL, or the path or URL of a tarball that `npm pack` made. A git URL without #<ref> stands for
               its tag v<x.y.z>. A version that is already installed needs no source, and stays as it is.
  --prefix     Gets bin/aenv and lib/aenv/<x.y.z>. The default is /usr/local for root, and ~/.local for others.
  --no-switch  Leaves bin/aenv as it is.
END
}

fail() {
  echo "install-cli.sh: $1" >&2
  exit 1
}

# What npm is to install. It would look up anything else in a registry, where the name is not this project's.
npm_source() {
  case $1 in
    git+* | git://*) url=$1 ;;
    git@*) url=git+ssh://$1 ;;
    ssh://* | *://*.git | *://*.git#*) url=git+$1 ;;
    http://*.tgz | http://*.tar.gz | https://*.tgz | https://*.tar.gz) printf '%s\n' "$1" && return ;;
    *://*) fail "$1 is neither a tarball nor a git URL; for a repository, put git+ before it." ;;
    *)
      [ -f "$1" ] || fail "There is no tarball $1; --from takes one, or a git URL."
      printf 'file:%s/%s\n' "$(cd -- "$(dirname -- "$1")" && pwd)" "$(basename -- "$1")" && return
      ;;
  esac
  case $url in
    *#*) printf '%s\n' "$url" ;;
    *) printf '%s#v%s\n' "$url" "$version" ;;
  esac
}

# A version gets its name only when it is whole, so a failure leaves what was installed as it was.
install_version() {
  [ -n "$from" ] || fail "aenv $version is not in $releases; name its source with --from."
  command -v npm >/dev/null || fail "npm is not on PATH; install Node.js and npm first."
  spec=$(npm_source "$from")
  mkdir -p "$releases" || fail "$prefix cannot be written; run this as root, or choose another --prefix."
  draft=$(mktemp -d "$releases/.draft.XXXXXX")
  trap 'rm -rf "$draft"' EXIT
  trap 'exit 130' INT TERM HUP
  chmod 755 "$draft"
  npm install --global --install-links --no-audit --no-fund --prefix "$draft" "$spec" >&2 ||
    fail "npm could not install $from."
  manifest=$draft/lib/node_modules/aenv/package.json
  [ -f "$manifest" ] || fail "$from does not hold aenv."
  found=$(node -p 'require(process.argv[1]).version' "$manifest")
  [ "$found" = "$version" ] || fail "$from holds aenv $found, not $version."
  [ -d "$releases/$version" ] || mv "$draft" "$releases/$version"
}

version='' from='' switch=yes
if [ "$(id -u)" = 0 ]; then prefix=/usr/local; else prefix=$HOME/.local; fi
while [ $# -gt 0 ]; do
  case $1 in
    --version | --from | --prefix) [ -n "${2:-}" ] || fail "$1 needs a value." ;;
  esac
  case $1 in
    --version) version=${2#v} && shift ;;
    --from) from=$2 && shift ;;
    --prefix) prefix=$2 && shift ;;
    --no-switch) switch=no ;;
    -h | --help) usage && exit ;;
    *) fail "There is no option $1; --help shows the usage." ;;
  esac
  shift
done
case $version in
  *[!0-9A-Za-z.-]*) false ;;
  [0-9]*.[0-9]*.[0-9]*) true ;;
  *) false ;;
esac || fail "--version must name one version, such as 1.2.3."
case $prefix in /*) ;; *) prefix=$PWD/$prefix ;; esac

umask 022
releases=$prefix/lib/aenv
[ -d "$releases/$version" ] || install_version
[ "$switch" = yes ] || exit 0

mkdir -p "$prefix/bin"
ln -sf "../lib/aenv/$version/bin/aenv" "$prefix/bin/.aenv.$$"
mv -f "$prefix/bin/.aenv.$$" "$prefix/bin/aenv"
echo "$prefix/bin/aenv is aenv $version."
