import pytest

from ggplan.units import MiB


@pytest.mark.parametrize("backend", ["llama-server", "python"])
def test_the_dry_run_gives_the_sizes_of_the_real_load(machine, zoo, backend):
    box = machine("3060,3090")
    flags = (zoo("gemma-3-27b-Q4_K_M"), "-c", 16384, "-np", 2, "-kvu", "-ngl", 60, "-ts", "42,18")
    plan = box.ggplan("plan", *flags, "--verify", "--backend", backend, "--json").json
    assert plan["confidence"] == "measured"
    assert max(peak for path in box.state.iterdir() for _, peak in box.held(path.name)) < 600 * MiB  # no allocation

    real = box.probe("--load-only", *plan["llama_server"]["args"], env=plan["llama_server"]["env"])["buffers"]
    labels = {"weights": "model", "cache": "KV", "compute": "compute"}
    assert len(plan["comparisons"]) == 9
    for row in plan["comparisons"][:6]:
        assert row["measured_bytes"] / MiB == pytest.approx(real[row["device"]][labels[row["kind"]]], abs=1)


def test_run_serves_a_verified_plan(machine, zoo):
    run = machine("3060").run(zoo("llama-3.1-8b-Q4_K_M"), "-c", 4096, "--verify")
    assert run.ready()["confidence"] == "measured"
    run.fill_context(4096)
