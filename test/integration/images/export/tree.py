"""`change <root>` applies the changes on standard input to a tree, and `describe <root>` prints all that is in it."""

import contextlib
import hashlib
import json
import os
import shutil
import stat
import struct
import sys
from typing import Any

NAMES = [b"a", b"b", b"c", b"d e", b"\xff\xfe", "é\n".encode(), b"n" * 255, b"-x=y"]
OWNERS = [0, 1000, 70_000, 3_000_000_000]
MODES = [0o644, 0o755, 0o4755, 0o2750, 0o1777, 0]
CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 10 | 1 << 13, 0, 0, 0)
ACL = struct.pack("<I", 2) + b"".join(
    struct.pack("<HHi", *entry) for entry in [(1, 6, -1), (2, 4, 1000), (4, 4, -1), (16, 4, -1), (32, 0, -1)]
)
XATTRS = [("user.note", b"\n=\0\xff"), ("security.capability", CAPABILITY), ("system.posix_acl_access", ACL)]


def paths(root: bytes) -> list[bytes]:
    return sorted(os.path.join(folder, name) for folder, folders, files in os.walk(root) for name in folders + files)


def is_kind(path: bytes, kind: int) -> bool:
    return stat.S_IFMT(os.lstat(path).st_mode) == kind


def remove(path: bytes) -> None:
    if os.path.lexists(path):
        shutil.rmtree(path) if is_kind(path, stat.S_IFDIR) else os.unlink(path)


def write(path: bytes, offset: int, data: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    os.pwrite(descriptor, data, offset)
    os.close(descriptor)


def change(root: bytes, action: str, first: int, second: int, third: int) -> None:
    """The numbers choose among what exists, so that most changes meet an earlier one."""
    everything = paths(root)
    folders = [root] + [path for path in everything if is_kind(path, stat.S_IFDIR)]
    files = [path for path in everything if is_kind(path, stat.S_IFREG)]
    new = os.path.join(folders[first % len(folders)], NAMES[second % len(NAMES)])
    old = everything[first % len(everything)] if everything else b""
    file = files[third % len(files)] if files else b""
    if action in ("file", "folder", "symlink", "fifo", "device", "sparse"):
        remove(new)
    if action == "file":
        write(new, 0, hashlib.shake_128(bytes(third)).digest(third * 37))
    elif action == "folder":
        os.mkdir(new)
    elif action == "symlink":
        os.symlink(b"../" + b"t" * (third % 300), new)
    elif action == "fifo":
        os.mkfifo(new)
    elif action == "device":
        os.mknod(new, stat.S_IFBLK if third % 2 else stat.S_IFCHR, os.makedev(4000 + third % 3, third * 997))
    elif action == "sparse":
        write(new, third * 5000, b"end")
    elif action == "link":
        os.link(file, new)
    elif action == "unlink":
        shutil.copy2(file, file + b"~")
        os.rename(file + b"~", file)
    elif action == "overwrite":
        before = os.lstat(file)
        write(file, first % max(before.st_size, 1), bytes([second % 256]))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif action == "remove":
        remove(old)
    elif action == "empty":
        for name in os.listdir(os.path.dirname(new)):
            remove(os.path.join(os.path.dirname(new), name))
    elif action == "move":
        os.rename(everything[third % len(everything)] if everything else b"", new)
    elif action == "chown":
        os.lchown(old, OWNERS[second % len(OWNERS)], OWNERS[third % len(OWNERS)])
    elif action == "chmod" and not os.path.islink(old):
        os.chmod(old, MODES[second % len(MODES)])
    elif action == "touch":
        os.utime(old, (third, third * 1_000_000), follow_symlinks=False)
    elif action == "xattr":
        os.setxattr(file, *XATTRS[second % len(XATTRS)])
    elif action == "unxattr":
        for attribute in os.listxattr(file):
            os.removexattr(file, attribute)


def describe(root: bytes) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    first_names: dict[int, str] = {}
    for path in paths(root):
        found, name = os.lstat(path), path[len(root) :].decode("latin1")
        attributes = os.listxattr(path, follow_symlinks=False)
        tree[name] = {
            "mode": f"{found.st_mode:o}",
            "owner": f"{found.st_uid}:{found.st_gid}",
            "time": str(found.st_mtime_ns),
            "device": f"{os.major(found.st_rdev)}:{os.minor(found.st_rdev)}",
            "sameAs": first_names.setdefault(found.st_ino, name),
            "xattrs": {key: os.getxattr(path, key, follow_symlinks=False).hex() for key in attributes},
        }
        if stat.S_ISLNK(found.st_mode):
            tree[name]["target"] = os.readlink(path).decode("latin1")
        elif stat.S_ISREG(found.st_mode):
            with open(path, "rb") as content:
                tree[name]["content"] = hashlib.sha256(content.read()).hexdigest()
    return tree


def main(command: str, root: bytes) -> None:
    if command == "describe":
        json.dump(describe(root), sys.stdout)
        return
    for each in json.load(sys.stdin):
        # Such as a move of a folder into itself.
        with contextlib.suppress(OSError):
            change(root, *each)
    # mke2fs keeps whole seconds.
    for path in paths(root):
        seconds = os.lstat(path).st_mtime_ns // 10**9
        os.utime(path, (seconds, seconds), follow_symlinks=False)


main(sys.argv[1], os.fsencode(sys.argv[2]))
