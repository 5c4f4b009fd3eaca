"""The flags of `torchrun`, besides those that Accelerate shares. Each is also a variable: `PET_NNODES`."""

from rankcall.config import values
from rankcall.config.flags.flag import Flag, Table
from rankcall.config.values import choice, several, text
from rankcall.model.request import USUAL_EXIT_BARRIER_TIMEOUT, USUAL_LOG_PREFIX, USUAL_SHUTDOWN_TIMEOUT

_OWN_LOGS = "rankcall writes the ranks' logs itself"

TORCHRUN: Table = (
    Flag("nnodes", values.node_range, "The number of nodes. MIN:MAX runs torchelastic under watch.", "nodes", 1),
    Flag(
        "nproc_per_node",
        values.either(values.rank_count, "auto", "cpu", "gpu", "xpu", "npu"),
        "The number of ranks on this node, or auto, cpu or gpu to count.",
        setting="ranks",
    ),
    Flag("node_rank", values.node_rank, "This node's number; 0 is the main node.", default=0),
    Flag("master_addr", values.address, "The main node's name or address.", setting="main_address"),
    Flag("master_port", values.port, "The port on the main node that the others dial.", setting="main_port"),
    Flag("standalone", None, "One node, on a free port."),
    Flag("rdzv_endpoint", values.endpoint, "The main node as HOST:PORT, in place of master_addr and master_port."),
    Flag("rdzv_id", text, "The job's id, the same on all nodes."),
    Flag("local_addr", text, "Accepted; the ranks reach the main node at the address that their node dialled."),
    Flag("run_path", None, "Accepted; the script runs as any other."),
    Flag("start_method", choice("spawn", "fork", "forkserver"), "Accepted; each rank is a new process."),
    Flag("redirects", values.streams, "Streams for the log only: 1 stdout, 2 stderr, 3 both.", aliases=("r",)),
    Flag("local_ranks_filter", several(values.whole(0)), "The local ranks that may write to the screen."),
    Flag("signals_to_handle", several(values.signal_name), "The signals that are passed on to the ranks."),
    Flag(
        "shutdown_timeout",
        values.duration,
        "The time between such a signal and SIGKILL.",
        default=USUAL_SHUTDOWN_TIMEOUT,
    ),
    Flag(
        "exit_barrier_timeout",
        values.duration,
        "How long a node whose ranks are done waits for the others. The main node always waits.",
        default=USUAL_EXIT_BARRIER_TIMEOUT,
    ),
    Flag(
        "log_line_prefix_template",
        text,
        "The prefix of each line under --tee, with ${role_name}, ${local_rank}, ${rank} or ${hostname}.",
        default=USUAL_LOG_PREFIX,
    ),
    Flag("print_completion", text, refused="it is for torchrun's own command; rankcall has `rankcall completion`"),
    Flag("event_log_handler", values.unless("null", text), ignored="rankcall's events go to report.json"),
    Flag("logs_specs", text, refused=_OWN_LOGS),
    Flag("duplicate_stdout_filters", text, refused=_OWN_LOGS),
    Flag("duplicate_stderr_filters", text, refused=_OWN_LOGS),
    Flag("numa_binding", text, refused="rankcall does not bind ranks to CPUs"),
    Flag("virtual_local_rank", refused="rankcall gives each rank its real local rank"),
)
