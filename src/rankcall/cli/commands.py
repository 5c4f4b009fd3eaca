"""The table of commands, from which dispatch, the usage text and shell completion are made."""

# The words that name a command, its module and function in this package, and what it does.
COMMANDS = {
    "launch": ("launch", "launch", "run a job, with the flags and configs of Accelerate, torchrun or DeepSpeed"),
    "accelerate launch": ("launch", "accelerate", "run a job as `accelerate launch` would"),
    "torchrun": ("launch", "torchrun", "run a job as `torchrun` would"),
    "deepspeed": ("launch", "deepspeed", "run a job as `deepspeed` would"),
    "check": ("check", "main", "the roll call and preflight alone, with the flags of launch"),
    "test": ("test", "main", "real collectives and a short training, with the flags of launch"),
    "watch": ("watch", "main", "the watchdog around another launcher: rankcall watch -- COMMAND"),
    "status": ("status", "main", "what each rank of a running job is doing"),
    "top": ("top", "main", "the same as a live view, with the step rate and the GPUs"),
    "runs": ("runs", "main", "your recorded runs, the newest first"),
    "attach": ("attach", "main", "why a job that was started without rankcall hangs: rankcall attach [PID]"),
    "explain": ("explain", "main", "a finding code's page, or the cause in a run folder or in logs"),
    "config": ("config", "main", "write a config file, which Accelerate also reads"),
    "env": ("env", "main", "a summary of this machine for a bug report, without secrets"),
    "completion": ("completion", "main", 'shell completion: eval "$(rankcall completion bash)"'),
}
SYNONYMS = {
    "accelerate-launch": "accelerate launch",
    "accelerate-config": "config",
    "accelerate config": "config",
    "accelerate env": "env",
    "accelerate test": "test",
}
