"""Run a command in a systemd unit's view of the file system, in namespaces of its own.

    unshare -rm python sandbox.py UNIT MACHINE COMMAND...

Each of MACHINE's folders `var/lib`, `mnt` and `home` stands in for the real one.
"""

import ctypes
import os
import struct
import sys
from collections import defaultdict
from pathlib import Path

STAND_INS = "var/lib", "mnt", "home"
_APPLIED = {
    *("ProtectSystem", "ProtectHome", "PrivateTmp", "StateDirectory"),
    *("ReadOnlyPaths", "ReadWritePaths", "InaccessiblePaths"),
}
_HARMLESS = {
    *("User", "StateDirectoryMode", "EnvironmentFile", "ExecStart", "Restart", "RestartSec"),
    *("KillMode", "TimeoutStopSec", "OOMPolicy", "CPUWeight", "IOWeight", "NoNewPrivileges"),
    *("CapabilityBoundingSet", "RestrictSUIDSGID"),
}
_READ_ONLY = {"full": ["/usr", "/boot", "/etc"], "strict": ["/"]}
_BIND, _MOUNT_SETATTR, _HERE, _RECURSIVE = 0x5000, 442, -100, 0x8000
_libc = ctypes.CDLL(None, use_errno=True)


def directives(unit):
    found = defaultdict(list)
    for line in unit.read_text().partition("[Service]")[2].partition("\n[")[0].splitlines():
        if line and not line.startswith("#"):
            name, _, words = line.partition("=")
            found[name] += words.split()
    if unknown := found.keys() - _APPLIED - _HARMLESS:
        raise NotImplementedError(f"teach tests/sandbox.py what {sorted(unknown)} do")
    return found


def enter(unit, machine):
    given = directives(unit)
    installed = {Path(sys.base_prefix), Path(sys.prefix), Path(__file__).parents[1]}
    handles = {path.resolve(): os.open(path, os.O_PATH) for path in installed}
    for name in STAND_INS:
        _mount(machine / name, f"/{name}")
    shut = _paths(given["InaccessiblePaths"])
    if given["ProtectHome"]:
        assert given["ProtectHome"] == ["yes"]
        shut += _paths(["/home", "/root", "/run/user"])
    covered = [*shut, *_paths(["/tmp", "/var/tmp"] if given["PrivateTmp"] else [])]
    for path in covered:
        _mount("tmpfs", path, b"tmpfs", 0)
    for path, handle in sorted(handles.items()):  # as they would be in /opt/covey
        path.mkdir(parents=True, exist_ok=True)
        _mount(f"/proc/self/fd/{handle}", path)
    (level,) = given["ProtectSystem"]
    for path in [*_paths(_READ_ONLY[level] + given["ReadOnlyPaths"]), *shut, *handles]:
        _set_read_only(path, True)
    state = [f"/var/lib/{name}" for name in given["StateDirectory"]]
    for path in _paths([*state, *given["ReadWritePaths"]]):
        _set_read_only(path, False)
    for path in set(covered) - set(shut):
        _set_read_only(path, False, flags=0)


def _paths(words):
    return [path for word in words if (path := Path(word.lstrip("-"))).exists()]


def _mount(source, target, kind=None, flags=_BIND):
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), kind, flags, None), target)


def _set_read_only(path, on, flags=_RECURSIVE):
    if not os.path.ismount(path):
        _mount(path, path)
    change = struct.pack("4Q", on, not on, 0, 0)
    size = ctypes.c_size_t(len(change))
    _check(_libc.syscall(_MOUNT_SETATTR, _HERE, os.fsencode(path), flags, change, size), path)


def _check(result, path):
    if result:
        raise OSError(number := ctypes.get_errno(), os.strerror(number), str(path))


if __name__ == "__main__":
    enter(Path(sys.argv[1]), Path(sys.argv[2]))
    os.chdir("/")
    unprivileged = ["setpriv", "--no-new-privs", "--bounding-set=-all", "--inh-caps=-all"]
    os.execvp("setpriv", [*unprivileged, *sys.argv[3:]])
