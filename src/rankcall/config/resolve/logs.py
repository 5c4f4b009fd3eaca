"""Where each rank's output goes, by torchrun's flags or DeepSpeed's."""

import os
from collections.abc import Mapping

from rankcall.config.settings import Given
from rankcall.model.request import USUAL_LOG_PREFIX, Logs, Stream

_BOTH: frozenset[Stream] = frozenset({"stdout", "stderr"})


def read_logs(given: Given, ranks: int) -> Logs:
    if folder := given["enable_each_rank_log"]:
        return Logs(folder=folder, layout="deepspeed", redirected=dict.fromkeys(range(ranks), _BOTH))
    if given["log_dir"] == os.devnull:  # torchrun then redirects and filters nothing.
        return Logs(role=given["role"] or "default")

    def streams(key: str, rank: int) -> frozenset[Stream]:
        chosen: Mapping[int | None, frozenset[Stream]] = given[key] or {}
        return chosen.get(rank, chosen.get(None, frozenset()))

    teed = {rank: streams("tee", rank) for rank in range(ranks)}
    redirected = {rank: streams("redirects", rank) - teed[rank] for rank in range(ranks)}
    return Logs(
        folder=given["log_dir"],
        redirected={rank: chosen for rank, chosen in redirected.items() if chosen},
        teed={rank: chosen for rank, chosen in teed.items() if chosen},
        shown=frozenset(given["local_ranks_filter"]) if given["local_ranks_filter"] else None,
        role=given["role"] or "default",
        prefix=given["log_line_prefix_template"] or USUAL_LOG_PREFIX,
    )
