"""One rank's command and environment, from the node's Request and the Plan that all nodes agreed on."""

from collections.abc import Mapping
from string import Template

from rankcall.config.sources import ssh_assignment
from rankcall.model.plan import Plan, Seat
from rankcall.model.request import Request


def rank_command(request: Request, seat: Seat) -> list[str]:
    if (program := request.program) is None:
        raise ValueError("the request has no program to run")
    # torchrun and DeepSpeed unbuffer their ranks; Accelerate's single process is plain `python script`.
    python = [request.python.value] if request.protocol == "plain" else [request.python.value, "-u"]
    before = {"script": python, "module": [*python, "-m"], "executable": []}[program.kind]
    local_rank = [f"--local_rank={seat.local_rank}"] if request.local_rank_argument else []
    command = [*before, program.target, *local_rank, *program.arguments]
    if request.protocol == "torchrun":  # It fills in `${local_rank}` and `$local_rank`, and turns `$$` into `$`.
        command[1:] = [Template(word).safe_substitute(local_rank=_local_place(request, seat)) for word in command[1:]]
    return command


def _local_place(request: Request, seat: Seat) -> int:
    return request.share.index if request.share else seat.local_rank


def rank_environment(request: Request, plan: Plan, seat: Seat, environ: Mapping[str, str]) -> dict[str, str]:
    """The rank's whole environment."""
    complete = {**environ, **request.exports}
    complete.pop(ssh_assignment.VARIABLE, None)  # A launcher that the script starts is not this node's agent.
    complete.pop("RANKCALL_NOTIFY", None)  # Experiment trackers record a rank's environment.
    if request.protocol == "plain":
        return complete | (_attempt(plan, seat) if plan.policy.max_restarts else {})
    complete.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    member, share = plan.members[seat.node], request.share
    rank = member.first_rank + seat.local_rank
    local_rank, local_ranks = _local_place(request, seat), share.count if share else member.count
    variables: dict[str, object] = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": plan.world,
        "LOCAL_WORLD_SIZE": local_ranks,
        "MASTER_ADDR": seat.main_address,
        "MASTER_PORT": plan.main_port,
    }
    if request.protocol == "deepspeed":
        variables |= {"LOCAL_SIZE": local_ranks, "CROSS_RANK": seat.node, "CROSS_SIZE": len(plan.members)}
    else:
        variables |= {
            "GROUP_RANK": seat.node,
            "GROUP_WORLD_SIZE": len(plan.members),
            "ROLE_NAME": request.logs.role,
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": plan.world,
            "TORCHELASTIC_RUN_ID": request.exports.get("TORCHELASTIC_RUN_ID", plan.run_id),
            "TORCHELASTIC_USE_AGENT_STORE": request.agent_store,
            "TORCHELASTIC_ERROR_FILE": seat.error_file,
            "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(request.signals),
        }
    if request.protocol == "torchrun" or plan.policy.max_restarts:
        variables |= _attempt(plan, seat)
    return complete | {name: str(value) for name, value in variables.items()}


def _attempt(plan: Plan, seat: Seat) -> dict[str, str]:
    return {"TORCHELASTIC_RESTART_COUNT": str(seat.attempt), "TORCHELASTIC_MAX_RESTARTS": str(plan.policy.max_restarts)}
