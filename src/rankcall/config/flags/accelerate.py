"""The flags of `accelerate launch`. Its config files use the same names as keys."""

from rankcall.config import values
from rankcall.config.flags.flag import Flag, Table
from rankcall.config.values import boolean, choice, count, either, number, several, text, whole

NO_TPU = "rankcall does not start TPU jobs"
NO_SAGEMAKER = "rankcall does not start SageMaker jobs"
NO_MEGATRON = "rankcall does not configure Accelerate's Megatron-LM plugin"
NO_MPIRUN = "rankcall does not call mpirun, though it runs under it: mpirun rankcall launch SCRIPT"

GENERAL: Table = (
    Flag("config_file", text, "An Accelerate config, YAML or JSON. By default the one that `rankcall config` writes."),
    Flag("cpu", None, "Run the ranks on CPUs, over Gloo."),
    Flag("multi_gpu", None, "Run one rank on each GPU."),
    Flag("use_deepspeed", None, "Train with DeepSpeed."),
    Flag("use_fsdp", None, "Train with FSDP."),
    Flag("use_parallelism_config", None, "Hand the parallelism_config settings to the ranks."),
    Flag("mixed_precision", choice("no", "fp16", "bf16", "fp8"), "no, fp16, bf16 or fp8.", default="no"),
    Flag("num_processes", values.unless("-1", count), "The number of ranks on all nodes together.", setting="world"),
    Flag("num_machines", values.node_count, "The number of nodes.", setting="nodes", default=1),
    Flag("machine_rank", values.node_rank, "This node's number; 0 is the main node.", setting="node_rank", default=0),
    Flag("main_process_ip", values.address, "The main node's name or address.", setting="main_address"),
    Flag("main_process_port", values.port, "The port on the main node that the others dial.", setting="main_port"),
    Flag("gpu_ids", values.device_list, "The GPUs of this node to use, such as 0,1; or all."),
    Flag("num_cpu_threads_per_process", count, "OMP_NUM_THREADS for each rank."),
    Flag("enable_cpu_affinity", None, "Have Accelerate bind each rank to the CPUs near its GPU."),
    Flag("same_network", None, "Accepted; the nodes meet in the same way with and without it."),
    Flag("debug", None, "Have Accelerate compare the shapes of tensors before each collective."),
    Flag("quiet", None, "Accepted; rankcall prints no traceback of its own.", aliases=("q",)),
)

# Accelerate hands these to torchrun.
ELASTIC: Table = (
    Flag("module", None, "The program is a module, as with python -m.", aliases=("m",)),
    Flag("no_python", None, "The program is an executable, to be run without the interpreter."),
    Flag("rdzv_backend", text, "static, or c10d, under which the nodes need no node rank.", default="static"),
    Flag("rdzv_conf", values.pairs, "KEY=VALUE pairs. join_timeout and timeout set the join timeout."),
    Flag("max_restarts", whole(0), "How often all ranks are started again after a failure.", default=0),
    Flag("monitor_interval", number, "Accepted; rankcall hears of a rank's end at once, without polling."),
    Flag("role", text, "The ranks' ROLE_NAME, and their label under --tee.", default="default"),
    Flag("log_dir", text, "The folder for per-rank logs. By default the run folder."),
    Flag("tee", values.streams, "Streams for both log and screen: 1 stdout, 2 stderr, 3 both.", aliases=("t",)),
)


def _handed_on(prefix: str, *rows: tuple[str, values.Parser | None, object]) -> Table:
    """Rows of name, parser and default, for flags whose variable is their own name."""
    return tuple(Flag(name, parse, default=usual, variable=prefix + name.upper()) for name, parse, usual in rows)


_BACKENDS = (
    "no eager aot_eager inductor aot_ts_nvfuser nvprims_nvfuser cudagraphs ofi fx2trt onnxrt tensorrt ipex "
    "aot_torchxla_trace_once torchxla_trace_once tvm hpu_backend neuron nvfuser aot_nvfuser aot_cudagraphs"
)
DYNAMO = _handed_on(
    "ACCELERATE_",
    ("dynamo_backend", choice(*_BACKENDS.upper().split()), "NO"),
    ("dynamo_mode", choice("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"), "default"),
    ("dynamo_use_fullgraph", None, False),
    ("dynamo_use_dynamic", None, None),
    ("dynamo_use_regional_compilation", None, False),
)

_SHARDING = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
_STATE_DICTS = ("FULL_STATE_DICT", "LOCAL_STATE_DICT", "SHARDED_STATE_DICT")
FSDP: Table = (
    *_handed_on(
        "",
        ("fsdp_version", whole(1, 2), 1),
        ("fsdp_sharding_strategy", choice(*_SHARDING, numbered=True), "FULL_SHARD"),
        ("fsdp_reshard_after_forward", either(choice(*_SHARDING, numbered=True), "true", "false"), "true"),
        ("fsdp_offload_params", boolean, False),
        ("fsdp_min_num_params", whole(0), 100_000_000),
        ("fsdp_auto_wrap_policy", choice("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"), None),
        ("fsdp_backward_prefetch", choice("BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH", numbered=True), None),
        ("fsdp_state_dict_type", choice(*_STATE_DICTS, numbered=True), None),
        ("fsdp_forward_prefetch", boolean, False),
        ("fsdp_use_orig_params", boolean, True),
        ("fsdp_cpu_ram_efficient_loading", boolean, True),
        ("fsdp_sync_module_states", boolean, True),
        ("fsdp_activation_checkpointing", boolean, False),
        ("fsdp_activation_checkpointing_offload", boolean, False),
        ("fsdp_ignored_modules", text, None),
    ),
    Flag("fsdp_transformer_layer_cls_to_wrap", text, variable="FSDP_TRANSFORMER_CLS_TO_WRAP"),
)

_OFFLOAD = choice("none", "cpu", "nvme")
DEEPSPEED: Table = (
    *_handed_on(
        "ACCELERATE_",
        ("deepspeed_config_file", text, None),
        ("deepspeed_moe_layer_cls_names", text, None),
        ("gradient_accumulation_steps", either(count, "auto"), None),
        ("gradient_clipping", either(number, "auto", "none"), None),
    ),
    *_handed_on(
        "ACCELERATE_DEEPSPEED_",
        ("zero_stage", whole(0, 3), None),
        ("offload_optimizer_device", _OFFLOAD, None),
        ("offload_param_device", _OFFLOAD, None),
        ("offload_optimizer_nvme_path", text, None),
        ("offload_param_nvme_path", text, None),
        ("zero3_save_16bit_model", boolean, None),
    ),
    Flag("zero3_init_flag", boolean, variable="ACCELERATE_DEEPSPEED_ZERO3_INIT"),
)

LAUNCHERS = choice("pdsh", "standard", "nossh", "openmpi", "mvapich", "mpich", "impi", "slurm")
HOSTFILE: Table = (
    Flag("deepspeed_hostfile", text, "A file of lines `HOST slots=N`.", setting="hostfile"),
    Flag("deepspeed_inclusion_filter", text, "The hosts and slots to use, such as a@b:0,2.", setting="include"),
    Flag("deepspeed_exclusion_filter", text, "The hosts and slots to leave out.", setting="exclude"),
    Flag(
        "deepspeed_multinode_launcher",
        LAUNCHERS,
        "pdsh starts every host over ssh; with standard or nossh you run the command on each.",
        setting="launcher",
    ),
)

FP8: Table = (
    *_handed_on(
        "ACCELERATE_",
        ("fp8_backend", text, None),
        ("fp8_use_autocast_during_eval", None, False),
        ("fp8_margin", whole(0), 0),
        ("fp8_interval", whole(0), 1),
        ("fp8_format", choice("HYBRID", "E4M3", "E5M2"), "HYBRID"),
        ("fp8_amax_history_len", count, 1024),
        ("fp8_amax_compute_algo", choice("max", "most_recent"), "most_recent"),
        ("fp8_enable_fsdp_float8_all_gather", boolean, True),
        ("fp8_pad_inner_dim", boolean, True),
        ("fp8_opt_level", text, None),
    ),
    Flag("fp8_override_linear_precision", several(boolean), "Three booleans: keep fprop, dgrad, wgrad out of fp8."),
)

PARALLELISM = _handed_on(
    "",
    ("parallelism_config_dp_replicate_size", count, 1),
    ("parallelism_config_dp_shard_size", whole(-1), 1),
    ("parallelism_config_tp_size", count, 1),
    ("parallelism_config_cp_size", count, 1),
    ("parallelism_config_cp_backend", choice("torch"), "torch"),
    ("parallelism_config_cp_comm_strategy", choice("allgather", "alltoall"), "allgather"),
    ("parallelism_config_sp_size", count, 1),
    ("parallelism_config_sp_backend", choice("deepspeed"), "deepspeed"),
    ("parallelism_config_sp_seq_length", text, "None"),
    ("parallelism_config_sp_seq_length_is_variable", boolean, True),
    ("parallelism_config_sp_attn_implementation", text, "sdpa"),
)

_TPU_ONLY = "it applies to TPUs only"
ELSEWHERE: Table = (
    Flag("tpu", refused=NO_TPU),
    Flag("tpu_cluster", refused=NO_TPU),
    Flag("no_tpu_cluster", None, "Accepted; it is the default."),
    Flag("tpu_use_sudo", ignored=_TPU_ONLY),
    Flag("downcast_bf16", ignored=_TPU_ONLY),
    Flag("vm", text, ignored=_TPU_ONLY),
    Flag("env", text, ignored=_TPU_ONLY),
    Flag("main_training_function", text, ignored=_TPU_ONLY),
    Flag("aws_access_key_id", text, refused=NO_SAGEMAKER),
    Flag("aws_secret_access_key", text, refused=NO_SAGEMAKER),
    Flag("mpirun_hostfile", text, refused=NO_MPIRUN),
    Flag("use_megatron_lm", refused=NO_MEGATRON),
    Flag("megatron_lm_*", text, ignored="it applies with --use_megatron_lm only"),
)
