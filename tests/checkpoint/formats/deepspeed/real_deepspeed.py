"""Runs batches of work in real DeepSpeed: real_deepspeed.py SHARED/deepspeed PLAN.json OUTPUT_DIRECTORY.

The plan is a list of {"world_size": N, "tasks": [...]}. A task either saves a checkpoint ({"name", "make": spec}) or
loads one, compares it with a case's expected tensors and resumes training ({"name", "load", "case", "set"}).
Results are written to OUTPUT_DIRECTORY/NAME.json. Imports take far longer than the tasks, so ranks are forked after
importing. They rendezvous through a file store.
"""

import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
from pathlib import Path

from fivefold.utils.garbage_collection import use_batch_scheduling


def resume_training(task):
    engine, spec = ds_resume.resume(Path(task["load"]), Path(task["case"]), overrides=task["set"])
    expected = load_file(Path(task["case"]) / "expected.safetensors")
    result = {
        "differences": ds_resume.differences(fixtures.live_state(engine, spec), expected),
        "step": engine.global_steps,
        "adam_steps": sorted({int(state["step"]) for state in engine.basic_optimizer.state.values()}),
        "losses": fixtures.train(engine, spec, 2),
    }
    engine.destroy()
    return result


def run_rank(rank, batch_index, batch):
    world_size = batch["world_size"]
    # Nothing listens on the port: DeepSpeed only names its shared memory after it.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), MASTER_PORT=str(os.getppid()))
    dist.init_process_group("gloo", f"file://{output_directory}/store-{batch_index}", rank=rank, world_size=world_size)
    deepspeed.init_distributed(dist_backend="gloo")
    for task in batch["tasks"]:
        print("TASK", task["name"], flush=True)
        if "make" in task:
            fixtures.make_case({**fixtures.DEFAULTS, "world_size": world_size, **task["make"], "name": task["name"]})
        result = {} if "make" in task else resume_training(task)
        if rank == 0:
            (output_directory / f"{task['name']}.json").write_text(json.dumps(result))
    dist.barrier()


def run_batch(batch_index, batch):
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=run_rank, args=(rank, batch_index, batch), daemon=True)
        for rank in range(batch["world_size"])
    ]
    for process in processes:
        process.start()
    while (running_processes := [process for process in processes if process.is_alive()]) and not any(
        process.exitcode for process in processes
    ):
        if not multiprocessing.connection.wait([process.sentinel for process in running_processes], timeout=600):
            break
    for process in processes:
        process.kill()
        process.join()


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    sys.path[0] = sys.argv[1]
    import make_ds_fixtures as fixtures

    os.environ.update(fixtures.ENV, PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    import deepspeed
    import ds_resume
    import torch.distributed as dist
    from safetensors.torch import load_file
    from transformers import BertForMaskedLM, GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

    # Use gloo: DeepSpeed's shared-memory collectives take 40 s to build, and busy-wait when ranks outnumber cores.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    use_batch_scheduling()
    gc.freeze()  # DeepSpeed calls gc.collect() several times for each engine

    plan, output_directory = json.loads(Path(sys.argv[2]).read_text()), Path(sys.argv[3]).resolve()
    os.chdir(output_directory)
    for batch_index, batch in enumerate(plan):
        run_batch(batch_index, batch)
