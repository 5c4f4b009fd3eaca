import os
import subprocess


def test_the_summary_names_torch_and_the_config_but_no_secret(tmp_path):
    (tmp_path / "c.yaml").write_text("distributed_type: FSDP\naws_secret_access_key: first-secret\n")
    variables = {"NCCL_DEBUG": "INFO", "WANDB_API_KEY": "second-secret", "HF_ENDPOINT": "https://me:third-secret@hub"}
    command = ["rankcall", "accelerate", "env", "--config_file", tmp_path / "c.yaml"]
    shown = subprocess.check_output(command, env=os.environ | variables, text=True)
    for line in ("torch: 2.", "gloo", "NCCL_DEBUG=INFO", "WANDB_API_KEY=<redacted>", "distributed_type: FSDP"):
        assert line in shown
    assert "-secret" not in shown
