"""llama-server as conda-forge built it, back to build 6402."""

import pytest

from tests.live.machine import assert_buffers_match
from tests.live.older_builds import older_server


def machine_with(machine, cards, build, cuda=False):
    box = machine(cards)
    box.env["GGPLAN_LLAMA_SERVER"] = str(older_server(build, cuda))
    return box


@pytest.mark.parametrize("build", [6402, 7423, 9222])
def test_an_older_build_serves_a_real_model_with_the_planned_cache(machine, smollm2, build):
    run = machine_with(machine, "", build).run(smollm2, "-c", 512, "-lm", "none", "--api-key", "older-key")
    (cache,) = (row for row in run.ready()["comparisons"] if row["kind"] == "cache")
    assert cache["measured_bytes"] == pytest.approx(cache["predicted_bytes"], rel=1e-3)
    key = {"Authorization": "Bearer older-key"}
    assert run.get("/props", key).json()["total_slots"] == 1
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in run.post("/v1/chat/completions", key, messages=question, temperature=0, max_tokens=16).text
    assert run.post("/v1/chat/completions", messages=question).status_code == 401


@pytest.mark.parametrize("build", [6800, 7700], ids=["output last", "output first"])
def test_a_partial_offload_lands_as_planned_however_ngl_counts(machine, zoo, build):
    box = machine_with(machine, "3060,4060", build, cuda=True)
    run = box.run(zoo("llama-3.1-8b-Q4_K_M"), "-c", 2048, "-ngl", 31, "-ts", "19,12", "-ncffn", 3, "-ub", 64)
    assert_buffers_match(run.ready())
    assert "warning" not in run.err


def test_larger_compute_buffers_are_planned_for(machine, zoo):
    run = machine_with(machine, "3060", 7700, cuda=True).run(zoo("llama-3.1-8b-Q4_K_M"), "-ub", 2048)
    plan = run.ready()
    assert "Planning again" not in run.err
    run.fill_context(plan["sequence_context"])


def test_verify_reads_an_older_dry_run(machine, zoo):
    box = machine_with(machine, "3090", 7700, cuda=True)
    plan = box.ggplan("plan", zoo("llama-3.1-8b-Q4_K_M"), "--verify", "--json").json
    assert plan["confidence"] == "measured"


def test_a_cpu_build_under_a_gpu_plan_gives_the_install_line(machine, smollm2):
    run = machine_with(machine, "3090", 9222).run(smollm2)
    assert run.wait() == 4
    assert "-DGGML_CUDA=ON" in run.err


def test_a_build_without_rpc_is_named(machine, smollm2):
    endpoint, _ = machine().rpc_server()
    result = machine_with(machine, "", 9222).ggplan("plan", smollm2, "--rpc", endpoint)
    assert result.code == 4
    assert "built without RPC" in result.err
