"""Where the nodes meet, by each launcher's rules."""

from rankcall.config import values
from rankcall.config.errors import conflict, ignored, tolerated, unsupported
from rankcall.config.flags.torchrun import TORCHRUN
from rankcall.config.resolve.interpreter import torch_release
from rankcall.config.resolve.job import Job
from rankcall.config.resolve.rank_count import Count
from rankcall.config.settings import Given, parse
from rankcall.model.request import Shape
from rankcall.model.setting import Origin, Setting
from rankcall.model.words import listing

STATIC_PORT = 29500
C10D_PORT = 29400
LOOPBACK = Setting("127.0.0.1")


def adopt_pet_variables(job: Job) -> None:
    """Accelerate leaves torchrun's node options unset for one machine, so Kubeflow's PET_* variables fill them."""
    given = job.given
    nodes = job.environ.get("PET_NNODES", "1")
    if job.strategy.cpu or job.strategy.kind == "single" or given["nodes"] != 1 or nodes in ("", "1", "1:1"):
        return
    if job.strategy.kind == "unstated" and (given["world"] == 1 or job.count_devices() < 2):
        return
    given.put("ranks", given.find("world") or Setting("auto", Origin("derived", "the number of GPUs:")))
    for key in ("world", "nodes", "node_rank", "main_address"):
        given.put(key, None)
    names = ("nnodes", "node_rank", "master_addr", "rdzv_endpoint", "rdzv_id")
    given.add_variables("PET_", [flag for flag in TORCHRUN if flag.name in names], job.environ)
    summary = f"num_machines is 1, but variable PET_NNODES is {nodes} and wins, as under Accelerate"
    given.warn(tolerated(conflict(summary, "Pass --num_machines, or unset PET_NNODES for a job on one node.")))


def use_port_of_older_torchrun(given: Given, python: str) -> None:
    """Before torch 2.12, torchrun takes port 29500 on one node too, and scripts may rely on that."""
    is_default = given["rdzv_backend"] == "static" and given["main_port"] is None and not given["rdzv_endpoint"]
    if is_default and given["nodes"] == 1 and (release := torch_release(python)) and release < (2, 12):
        given.put("main_port", Setting(STATIC_PORT))


def agent_hosts_store(job: Job, shape: Shape) -> bool:
    """Under c10d, a variable of torchrun's leaves the store to rank 0. One node on a free port is c10d too."""
    is_c10d = job.given["rdzv_backend"] == "c10d" or shape.main_port.value == 0
    return not (is_c10d and job.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1")


def build_shape(job: Job, count: Count) -> Shape:
    given = job.given
    if count.strategy.kind == "single":
        return Shape(ranks=count.ranks)
    if given["rdzv_backend"] not in (None, "static", "c10d") and not given["standalone"]:
        _refuse_backend(given.setting("rdzv_backend"))
    if given["nodes"] == 1:
        return _one_node(job, count)
    if standalone := given.commanded("standalone"):
        summary = f"{standalone.origin} is for one node, but the number of nodes is {given.setting('nodes')}"
        raise conflict(summary, "Replace it with --rdzv_backend c10d --rdzv_endpoint HOST:PORT.")
    address, port = _main_node(job)
    if port.value == 0:
        fix = f"Give all nodes the same port, such as {STATIC_PORT}."
        raise conflict(f"{port.origin} asks for any free port, which the other nodes cannot know", fix)
    return Shape(
        nodes=given.setting("nodes"),
        node_rank=_node_rank(given),
        ranks=count.ranks,
        world=count.world,
        main_address=address,
        main_port=port,
    )


def _refuse_backend(backend: Setting[str]) -> None:
    parse(values.choice("static", "c10d", "etcd", "etcd-v2"), backend.value, backend.origin)
    raise unsupported(backend, "rankcall's nodes meet on the main node, as with static and c10d")


def _one_node(job: Job, count: Count) -> Shape:
    given = job.given
    if (node_rank := given.find("node_rank")) and node_rank.value:
        summary = f"{node_rank.origin} is {node_rank.value}, but the job has one node, {given.setting('nodes')}"
        given.warn(ignored(f"{summary}: this node trains alone", "Give the number of nodes on every node."))
    address, port = LOOPBACK, Setting(0 if given["standalone"] or job.dialect == "torchrun" else STATIC_PORT)
    if not given["standalone"] and (given["rdzv_endpoint"] or given["main_port"] is not None):
        if job.follows_accelerate and not given["rdzv_endpoint"]:
            port = given.setting("main_port")
        else:
            address, port = _main_node(job)
    return Shape(
        nodes=given.setting("nodes"),
        ranks=count.ranks,
        world=count.world,
        main_address=address,
        main_port=port,
        # Accelerate moves off a busy port, and c10d jobs with different ids may share one.
        spare_port=not port.given or job.follows_accelerate or given["rdzv_backend"] == "c10d",
    )


def _main_node(job: Job) -> tuple[Setting[str], Setting[int]]:
    given = job.given
    if endpoint := given.find("rdzv_endpoint"):
        host, port = endpoint.value
        usual = Setting(C10D_PORT if given["rdzv_backend"] == "c10d" else STATIC_PORT)
        return Setting(host, endpoint.origin), usual if port is None else Setting(port, endpoint.origin)
    address = given.find("main_address")
    # With torchrun's static rendezvous, several nodes without an address are several launchers on one host.
    as_torchrun = "nodes" in given.entries and given.entries["nodes"].flag.name == "nnodes"
    if not address and given["nodes"] > 1 and (not as_torchrun or given["rdzv_backend"] == "c10d"):
        flag = "--main_process_ip" if job.follows_accelerate else "--rdzv_endpoint"
        fix = f"Pass {flag} with the name or address of node 0, the same on every node."
        raise conflict(f"the job has {given.setting('nodes')} nodes, but no main address", fix)
    return address or LOOPBACK, given.find("main_port") or Setting(STATIC_PORT)


def _node_rank(given: Given) -> Setting[int | None]:
    if given["rdzv_backend"] == "c10d":
        return Setting(None, given.setting("rdzv_backend").origin)
    if (in_file := given.find("rdzv_backend_in_file")) and in_file.value != "static":
        summary = f"{in_file.origin} has no effect, as under Accelerate: each node needs its own machine_rank"
        given.warn(ignored(summary, f"To use it, pass --rdzv_backend {in_file.value}."))
    node_rank, nodes = given.setting("node_rank"), given.setting("nodes")
    if node_rank.value >= nodes.value:
        summary = f"{node_rank.origin} is {node_rank.value}, but the number of nodes is {nodes}"
        raise conflict(summary, f"Number the nodes from 0 to {nodes.value - 1}.")
    return node_rank


def apply_rendezvous_options(given: Given) -> None:
    """Takes the join timeout and the job id from torchrun's flags, unless ours give them."""
    if (run_id := given.find("rdzv_id")) and run_id.value != "none" and not given["standalone"]:
        given.supply("job_id", run_id)
    if not (conf := given.find("rdzv_conf")):
        return
    for key in ("timeout", "join_timeout"):
        if key in conf.value:
            origin = Origin("derived", f"{key} in {conf.origin}")
            given.supply("join_timeout", Setting(parse(values.duration, conf.value[key], origin), origin))
    if unused := [key for key in conf.value if key not in ("timeout", "join_timeout")]:
        summary = f"{listing(unused)} in {conf.origin} has no effect: the roll call takes the place of the rendezvous"
        given.warn(ignored(summary, "Leave it out."))
