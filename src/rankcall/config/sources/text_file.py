"""Reads a user's text file, however their editor saved it."""

import os

from rankcall.config.errors import invalid, quoted, suggestion
from rankcall.model.finding import Refusal

MAX_BYTES = 4 * 2**20
# Left to choose among all encodings, the library takes a short UTF-8 file with an accent or an emoji for Cyrillic.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]


def read_text(path: str, what: str, most_bytes: int = MAX_BYTES) -> str:
    """`what` names the file in a refusal: "the hostfile"."""
    from charset_normalizer import from_bytes

    try:
        with open(path, "rb") as file:
            data = file.read(most_bytes + 1)
    except FileNotFoundError:
        raise missing(path, what) from None
    except OSError as error:
        raise invalid(f"{what} {path} cannot be read: {error.strerror}", "Name a file that you may read.") from None
    if len(data) > most_bytes:
        raise invalid(f"{what} {path} is larger than the limit of {most_bytes // 1024:,} KiB", "Check the path.")
    if (text := from_bytes(data, cp_isolation=ENCODINGS, threshold=1.0).best()) is None:
        raise invalid(f"{what} {path} is not a text file", "Check the path, or save the file as UTF-8.")
    return str(text)


def missing(path: str, what: str) -> Refusal:
    folder = os.path.dirname(path)
    try:
        neighbours = [os.path.join(folder, name) for name in os.listdir(folder or ".")[:1000]]
    except OSError:
        neighbours = []
    shown = path if path.isprintable() and path else quoted(path)
    return invalid(
        f"{what} {shown} does not exist",
        suggestion(path, neighbours, "Check the path, and that this node has the file."),
        f"It was looked for at {os.path.abspath(shown)} on {os.uname().nodename}.",
    )
