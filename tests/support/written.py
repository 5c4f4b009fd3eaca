"""What a run has left on the disk, for tests that search it."""

import gzip


def contents(*paths):
    """The bytes of these files and of all files in these folders, with recordings unpacked."""
    files = [file for path in paths for file in ([path] if path.is_file() else path.rglob("*")) if file.is_file()]
    return b"".join(gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes() for file in files)
