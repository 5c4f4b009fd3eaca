"""The flags of `deepspeed`."""

from rankcall.config import values
from rankcall.config.flags.accelerate import LAUNCHERS
from rankcall.config.flags.flag import Flag, Table
from rankcall.config.values import choice, text, unless

_NO_BINDING = "rankcall does not bind ranks to CPUs"

DEEPSPEED: Table = (
    Flag("hostfile", text, "A file of lines `HOST slots=N`. By default /job/hostfile, if it exists.", aliases=("H",)),
    Flag("include", text, "The hosts and slots to use, such as a@b:0,2.", aliases=("i",)),
    Flag("exclude", text, "The hosts and slots to leave out.", aliases=("e",)),
    Flag("num_nodes", unless("-1", values.node_count), "Use the first N hosts.", setting="nodes", default=1),
    Flag("num_gpus", unless("-1", values.rank_count), "Ranks on each node.", "ranks", aliases=("num_accelerators",)),
    Flag("master_addr", values.address, "The main node's name or address.", setting="main_address"),
    Flag("master_port", values.port, "The port on the main node that the others dial.", setting="main_port"),
    Flag("node_rank", unless("-1", values.node_rank), "With --no_ssh, this node's place in the hostfile.", default=0),
    Flag("no_ssh", None, "Start this node's ranks only; run the command on every host."),
    Flag("no_ssh_check", None, "Accepted; rankcall makes no connection just to check."),
    Flag("ssh_port", values.whole(1, values.LAST_PORT), "The port of the hosts' ssh servers."),
    Flag("force_multi", None, "Use ssh even for one host."),
    Flag("launcher", LAUNCHERS, "pdsh, for which rankcall uses plain ssh. The others are refused."),
    Flag("venv_script", text, "A script that each host sources first, over ssh."),
    Flag("module", None, "The program is a module, as with python -m."),
    Flag("no_python", None, "The program is an executable, to be run without the interpreter."),
    Flag("no_local_rank", None, "Do not pass --local_rank=N to the script."),
    Flag("enable_each_rank_log", unless("None", text), "Write each rank's output to a file in this folder."),
    Flag("log_level", choice("debug", "info", "warning", "error", "critical"), "Accepted; rankcall keeps no such log."),
    Flag("quiet", None, "Accepted; rankcall keeps no such log.", aliases=("q",)),
    Flag("save_pid", ignored="rankcall writes no pid file under /tmp; `rankcall status` finds a running job"),
    Flag("launcher_args", text, refused="rankcall calls neither pdsh nor mpirun; put ssh options in ~/.ssh/config"),
    Flag("autotuning", text, refused="the autotuner is part of DeepSpeed's own launcher"),
    Flag("bind_cores_to_rank", refused=_NO_BINDING),
    Flag("bind_core_list", text, refused=_NO_BINDING),
)
