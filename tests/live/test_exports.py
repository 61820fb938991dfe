"""The command, the preset and the snippet, run on simulated GPUs from a path that needs quoting."""

import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from ggplan.units import MiB
from scripts.simgpu.probe import BUFFER
from tests.processes import PATIENCE, free_port, wait_until

# The small card is left out, and the others are used against CUDA's order, so a wrong device name would show.
CARDS = "3060,3090,4090"
FLAGS = ("-c", 4096, "-dev", "CUDA1,CUDA0", "-ngl", 25, "-ts", "10,15", "-ot", r"blk\.9\.ffn_up=CUDA0", "-ncffn", 12)


@pytest.fixture
def export(machine, zoo, tmp_path):
    box, model = machine(CARDS), tmp_path / 'it\'s a "$MODEL" [模型] `id`.gguf'
    model.symlink_to(zoo("llama-3.1-8b-Q4_K_M"))

    def write(format, *extra):
        result = box.ggplan("plan", model, *FLAGS, "--format", format, *extra)
        assert result.code == 0, result.err
        (tmp_path / "export").write_text(result.out)
        return box, tmp_path / "export", box.ggplan("plan", model, *FLAGS, "--json").json["devices"]

    return write


@contextmanager
def serving(command, env, port, log):
    with open(log, "w") as file:
        process = psutil.Popen(command, env=env, stdout=file, stderr=file)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False) as client:

            def answers():
                assert process.poll() is None, log.read_text()
                with suppress(httpx.TransportError):
                    return client.get("/health").is_success

            wait_until(answers)
            yield client
    finally:
        for member in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def assert_logged_as_planned(log, devices, names):
    sizes = Counter()
    for name, kind, mib in BUFFER.findall(log):
        sizes[name, kind] += float(mib)
    for device, name in zip(devices, names, strict=True):
        assert sizes[name, "model"] == pytest.approx(device["weights_bytes"] / MiB, abs=0.1)
        assert sizes[name, "KV"] == pytest.approx(device["cache_bytes"] / MiB, abs=0.1)


def test_the_command(export, tmp_path):
    port = free_port()
    box, script, devices = export("posix", "--port", port)
    with serving(["sh", script], box.env | {"LLAMA_ARG_LOG_VERBOSITY": "4"}, port, tmp_path / "log") as client:
        assert client.post("/completion", json={"prompt": [1000] * 64, "n_predict": 2}).is_success
    assert_logged_as_planned((tmp_path / "log").read_text(errors="replace"), devices, ("CUDA0", "CUDA1"))


def test_the_preset(export, tmp_path):
    port = free_port()
    box, preset, devices = export("preset", "--name", "chat")
    variable, _, uuids = preset.read_text().splitlines()[0].split()[-1].partition("=")
    command = ["llama-server", "--models-preset", preset, "--port", str(port), "-lv", "4"]
    with serving(command, box.env | {variable: uuids}, port, tmp_path / "log") as client:
        assert client.post("/completion", json={"model": "chat", "prompt": [1000] * 64, "n_predict": 2}).is_success
    log = (tmp_path / "log").read_text(errors="replace")
    assert_logged_as_planned(log[log.rindex("loading model tensors") :], devices, ("CUDA1", "CUDA0"))


def test_the_snippet(export):
    box, snippet, devices = export("python")
    use = "print(llm.create_completion([1000] * 64, max_tokens=2)['usage']['prompt_tokens'], llm.n_ctx())"
    done = subprocess.run([sys.executable, "-c", snippet.read_text() + use], env=box.env, capture_output=True)
    assert done.stdout == b"64 4096\n", done.stderr
    assert_logged_as_planned(done.stderr.decode(errors="replace"), devices, ("CUDA0", "CUDA1"))
