"""Stands for `accelerate.commands`, which rankcall does not have."""

raise ImportError(
    "rankcall has no `commands` module. Run `rankcall launch` or `rankcall config`, or import this from `accelerate`."
)
