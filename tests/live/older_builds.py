"""Older llama-server builds from conda-forge, kept beside the simulator."""

import os
import shlex
import shutil
import subprocess

import pytest

from tests.live.machine import simulator_home

# What nvcc's own start-up code and CUDA graphs call. The simulator's build has neither.
_IDLE_CALLS = """__cudaRegisterFatBinary __cudaRegisterFatBinaryEnd __cudaRegisterFunction __cudaRegisterVar
__cudaUnregisterFatBinary cudaDeviceDisablePeerAccess cudaGraphDestroy cudaGraphExecDestroy cudaGraphExecUpdate
cudaGraphInstantiate cudaGraphLaunch cudaMemcpy3DPeerAsync cudaStreamEndCapture cudaStreamIsCapturing"""


def older_server(build, cuda=False):
    """A script that runs that build's llama-server. A CUDA build runs on the simulated cards."""
    prefix = simulator_home() / "conda" / f"{build}{'-cuda' * cuda}"
    script = prefix / "llama-server"
    if script.exists():
        return script
    if not (prefix / "bin/llama-server").exists():
        if not shutil.which("micromamba"):
            pytest.skip("the older builds come from conda-forge, and micromamba is not installed")
        package = ["--no-deps", f"llama.cpp={build}=cuda12*", "libstdcxx"] if cuda else [f"llama.cpp={build}=cpu*"]
        create = ["micromamba", "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge", *package]
        subprocess.run(create, env=os.environ | {"CONDA_OVERRIDE_CUDA": "12.9"}, check=True)
    if cuda:
        _stand_in_for_cuda_libraries(prefix / "lib")
    place = shlex.quote(str(prefix))
    variables = f"LD_LIBRARY_PATH={place}/lib GGML_CUDA_DISABLE_GRAPHS=1"
    script.write_text(f'#!/bin/sh\n{variables} exec {place}/bin/llama-server "$@"\n')
    script.chmod(0o755)
    return script


def _stand_in_for_cuda_libraries(folder):
    """Libraries for the loader to find. The preloaded simulator answers the calls that matter."""
    source = "".join(f"long {name}() {{ return 0; }}\n" for name in _IDLE_CALLS.split())
    for name in ("libcudart.so.12", "libcublas.so.12", "libcuda.so.1"):
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / name, f"-Wl,-soname,{name},--default-symver"]
        subprocess.run(command, input=source, text=True, check=True)
