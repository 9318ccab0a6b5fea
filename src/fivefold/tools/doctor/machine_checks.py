"""Checks of one host."""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from fivefold.planner.cluster import GIB
from fivefold.planner.local_cluster import (
    get_cache_directory,
    get_core_count,
    get_host_memory,
    has_gpu_driver,
    load_local_cluster,
)
from fivefold.tools.doctor.finding import Finding, make_finding
from fivefold.utils.errors import UserError

_MIN_TORCH_VERSION = (2, 11)
_SHARED_MEMORY = "/dev/shm"
_MIN_SHARED_MEMORY_BYTES = GIB  # Docker's default, 64 MiB, is too little for NCCL
_MIN_DISK_BYTES = 5 * GIB
_INSTALL_TORCH = "pip install 'torch>=2.11'"


def _parse_version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def _run_command(command: list[str], stdin: str = "") -> tuple[bool, str]:
    """Return whether `command` succeeded, and its combined output."""
    try:
        process = subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return process.returncode == 0, (process.stdout + process.stderr).strip()


def _get_first_line(text: str) -> str:
    return text.partition("\n")[0]


def check_software() -> list[Finding]:
    """The last finding is the one about torch."""
    python = Finding("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    try:
        import torch
    except Exception as error:  # a broken install raises OSError and others too
        return [python, Finding("torch", f"cannot be imported: {error}", "error", _INSTALL_TORCH)]
    is_usable = _parse_version(torch.__version__) >= _MIN_TORCH_VERSION and torch.distributed.is_available()
    detail = str(torch.__version__)
    if not torch.distributed.is_available():
        detail += ", without torch.distributed"
    return [python, make_finding("torch", detail, is_usable, _INSTALL_TORCH, "error")]


def check_hardware() -> list[Finding]:
    import torch

    from fivefold.training.hardware import choose_precision

    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpu_names = [torch.cuda.get_device_name(index) for index in range(gpu_count)]
    smi_result = None
    if shutil.which("nvidia-smi"):
        smi_result = _run_command(["nvidia-smi"])
    elif has_gpu_driver():
        smi_result = (False, "not found")
    findings = [check_gpu(smi_result, torch.version.cuda, gpu_names)]
    if gpu_names:
        device = torch.device("cuda", torch.cuda.current_device())
        findings.append(_check_gpu_kernels())
        bf16_fix = "set precision: fp16"
    else:
        device = torch.device("cpu")
        bf16_fix = "nothing is needed: precision: auto takes fp32, at a quarter of the speed"
    has_bf16 = choose_precision("auto", device) == "bf16"
    bf16_detail = f"the {'GPU' if gpu_names else 'CPU'} has {'' if has_bf16 else 'no '}bf16 instructions"
    findings.append(make_finding("bf16", bf16_detail, has_bf16, bf16_fix))
    findings.append(_check_compiler(device.type))
    host_bytes = get_host_memory()
    host_detail = f"{host_bytes / GIB:.1f} GiB and {get_core_count()} cores"
    host_fix = "give the machine or container at least 2 GiB"
    return [*findings, make_finding("host", host_detail, host_bytes >= 2 * GIB, host_fix)]


def check_gpu(smi_result: tuple[bool, str] | None, torch_cuda_version: str | None, gpu_names: list[str]) -> Finding:
    """Check that the driver, torch's CUDA version and the visible GPUs are consistent.

    `smi_result` is nvidia-smi's success and output, or None if the host has no driver.
    """
    smi_succeeded, smi_output = smi_result or (False, "")
    versions = re.search(r"Driver Version: *([\d.]+).*CUDA Version: *([\d.]+)", smi_output)
    driver = f"driver {versions[1]}, for CUDA up to {versions[2]}" if versions else "no driver version"
    if gpu_names:
        models = ", ".join(sorted(set(gpu_names)))
        return Finding("gpu", f"{len(gpu_names)} x {models}; {driver}; torch has CUDA {torch_cuda_version}")
    if smi_result is None:
        return Finding("gpu", "none, so training runs on the CPU")
    if not smi_succeeded:
        fix = "reboot after a driver update, or reinstall the driver; start a container with --gpus all"
        return Finding("gpu", f"nvidia-smi fails: {_get_first_line(smi_output)}", "warning", fix)
    fix = f"install a build of torch for CUDA {versions[2] if versions else '12'} or older, from pytorch.org"
    if torch_cuda_version is None:
        return Finding("gpu", f"{driver}, but this build of torch has no CUDA", "warning", fix)
    # Only major versions are compared, because minor versions are compatible.
    if versions and _parse_version(torch_cuda_version)[0] > _parse_version(versions[2])[0]:
        detail = f"{driver}, but torch needs CUDA {torch_cuda_version}"
        return Finding("gpu", detail, "error", f"update the driver, or {fix}")
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible_devices_text = "not set" if visible_devices is None else repr(visible_devices)
    detail = f"{driver}, but torch sees no GPU (CUDA_VISIBLE_DEVICES is {visible_devices_text})"
    return Finding("gpu", detail, "warning", "check that variable, and ask the scheduler or the container for a GPU")


def _check_gpu_kernels() -> Finding:
    import torch

    try:
        torch.ones(8, 8, device="cuda").square().sum().item()
    except RuntimeError as error:
        fix = "install a build of torch for this GPU's architecture, and see that no other program has filled it"
        return Finding("gpu kernels", str(error).splitlines()[0], "error", fix)
    return Finding("gpu kernels", "a kernel ran")


def _check_compiler(device_type: str) -> Finding:
    import torch

    from fivefold.kernels.compilation import find_missing_toolchain

    fix = "install g++ and Python's headers (apt install g++ python3-dev), or set compile: false"
    if missing := find_missing_toolchain(torch.device(device_type)):
        return Finding("compiler", f"this machine lacks {missing}, so kernels run uncompiled", "warning", fix)
    source = "int main(void) { return 0; }\n"
    if device_type == "cpu":
        compiler = os.environ.get("CXX") or next(filter(shutil.which, ["g++", "clang++"]))
        options = ["-x", "c++", "-std=c++17", "-fopenmp"]
        source = "#include <omp.h>\n" + source
    else:
        compiler = os.environ.get("CC") or next(filter(shutil.which, ["gcc", "clang"]))
        options = ["-x", "c"]
    with tempfile.TemporaryDirectory() as directory:
        succeeded, output = _run_command([compiler, *options, "-", "-o", str(Path(directory, "probe"))], source)
    if not succeeded:
        return Finding("compiler", f"{compiler} cannot build a program: {_get_first_line(output)}", "error", fix)
    _, version_output = _run_command([compiler, "--version"])
    return Finding("compiler", _get_first_line(version_output))


def check_storage() -> list[Finding]:
    findings = [_check_shared_memory()] if os.path.isdir(_SHARED_MEMORY) else []
    output_fix = "set output to a directory with free space: a checkpoint takes 12 bytes for each parameter"
    cache_fix = "set FIVEFOLD_CACHE to a writable directory with free space for the tokenized data"
    temporary_fix = "set TMPDIR to a directory with free space for compiled kernels"
    return [
        *findings,
        _check_directory("disk", Path.cwd(), output_fix),
        _check_directory("cache", get_cache_directory(), cache_fix),
        _check_directory("temporary files", Path(tempfile.gettempdir()), temporary_fix),
    ]


def _check_shared_memory() -> Finding:
    free_bytes = shutil.disk_usage(_SHARED_MEMORY).free
    detail = f"{free_bytes / GIB:.2f} GiB free in {_SHARED_MEMORY}"
    if free_bytes >= _MIN_SHARED_MEMORY_BYTES:
        return Finding("shared memory", detail)
    if not has_gpu_driver():
        return Finding("shared memory", f"{detail}; only GPUs need more")
    return Finding("shared memory", detail, "warning", "start the container with --shm-size=8g or --ipc=host")


def _check_directory(check: str, directory: Path, fix: str) -> Finding:
    """If `directory` does not exist, its nearest existing ancestor is checked."""
    absolute_path = directory.absolute()
    existing_path = next(path for path in (absolute_path, *absolute_path.parents) if os.path.exists(path))
    free_bytes = shutil.disk_usage(existing_path).free
    is_writable = existing_path.is_dir() and os.access(existing_path, os.W_OK)
    detail = f"{free_bytes / GIB:,.1f} GiB free in {directory}" if is_writable else f"{directory} cannot be written to"
    return make_finding(check, detail, is_writable and free_bytes >= _MIN_DISK_BYTES, fix)


def check_local_ranks() -> Finding:
    """Launch ranks as `train` does. Their measurements also refresh the planner's cached `local` cluster."""
    try:
        cluster = load_local_cluster(remeasure=True)
    except UserError as error:
        fix = "allow processes to start and to connect over the loopback interface"
        return Finding("local ranks", str(error).strip().splitlines()[-1], "error", fix)
    gflops = ", ".join(f"{1e3 * tflops:,.0f} in {precision}" for precision, tflops in cluster.device.tflops.items())
    detail = f"GFLOP/s for each {'core' if cluster.is_cpu else 'GPU'}: {gflops}"
    if cluster.is_cpu or cluster.node.devices > 1:
        detail += f"; {cluster.node.link_gb_s:.1f} GB/s between ranks"
    return Finding("local ranks", detail)
