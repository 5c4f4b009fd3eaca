from support.fake_nvml import fake_nvml


def test_task_for_each_gpu_is_not_told_that_its_gpu_is_shared_or_that_others_idle(bench, tmp_path):
    step = {
        "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "localhost", "SLURM_STEP_NUM_NODES": "1",
        "SLURM_NODEID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2",
        "MASTER_PORT": str(bench.port), **fake_nvml(tmp_path, 2),
    }  # fmt: skip
    tasks = [bench.start("check", {**step, "SLURM_PROCID": task, "SLURM_LOCALID": task}) for task in "01"]
    for task in tasks:
        assert [code for code in task.succeeds().codes if code.startswith("gpu-")] == []
        assert [row["result"] for row in task.report["checks"] if row["name"] == "GPUs"] == ["passed"] * 2
