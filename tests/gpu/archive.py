"""Packs the run folders of the GPU suite into one file that holds no path or name of the machine.

`tests/support/keep_recording.py JOB/run-node0 NAME` turns an unpacked job into a test.
"""

import gzip
import io
import socket
import tarfile
import zlib

from support.keep_recording import clean

MAX_SIZE = 15 << 20
HOST = "gpu-host"


def cleaned(path, host):
    content = path.read_bytes()
    if path.suffix == ".gz":  # Unlike the gzip module, zlib reads a file whose writer was killed.
        content = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(content)
    content = clean(content.decode(errors="replace"), {host: HOST}).encode()
    return gzip.compress(content, mtime=0) if path.suffix == ".gz" else content


def pack(folder, target):
    """Writes `target`, a .tar.xz. Returns the names of the largest jobs, if it had to leave them out."""
    host, jobs, left_out = socket.gethostname(), {}, []
    for path in sorted(filter(lambda path: path.is_file(), folder.rglob("*"))):
        name = path.relative_to(folder).as_posix().replace(f"/nodes/{host}-", f"/nodes/{HOST}-")
        jobs.setdefault(name.partition("/")[0], {})[name] = cleaned(path, host)
    while True:
        with tarfile.open(target, "w:xz", preset=2) as archive:
            for name, content in (file for files in jobs.values() for file in files.items()):
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        if target.stat().st_size <= MAX_SIZE:
            return left_out
        left_out.append(max(jobs, key=lambda job: sum(map(len, jobs[job].values()))))
        del jobs[left_out[-1]]
