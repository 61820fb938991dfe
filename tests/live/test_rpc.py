"""Plans over ggml-rpc-server on loopback."""

import signal

import httpx
import pytest

from ggplan.units import MiB
from tests.live.machine import assert_buffers_match

both_backends = pytest.mark.parametrize("backend", ["llama-server", "python"])
OVER_TWO = ("-dev", "RPC0,RPC1", "-ngl", "all", "-ts", "16,15", "-c", 256)


def greedy_text(run):
    run.ready()
    reply = run.post("/v1/completions", prompt="The three primary colors are", temperature=0, max_tokens=24)
    assert run.stop() == 0
    return reply.json()["choices"][0]["text"]


def two_cpu_servers(machine):
    (first, _), (second, process) = (machine().rpc_server("--threads", 1) for _ in range(2))
    return f"{first},{second}", second, process


@both_backends
def test_a_split_over_two_cpu_servers_gives_the_text_of_one_machine(machine, smollm2, backend):
    endpoints, _, _ = two_cpu_servers(machine)
    split = machine().run(smollm2, "--backend", backend, "--rpc", endpoints, *OVER_TWO)
    assert [device["endpoint"] for device in split.ready()["devices"]] == endpoints.split(",")
    assert_buffers_match(split.ready())
    text = greedy_text(split)
    assert "blue" in text
    assert text == greedy_text(machine().run(smollm2, "--backend", backend, "--cpu", "-c", 256))


def test_simulated_cards_behind_servers_hold_what_was_planned(machine, zoo):
    endpoints = ",".join(machine(cards).rpc_server()[0] for cards in ("4060:5800", "3060:10000,t4:13500"))
    run = machine("4060:7000").run(zoo("llama-3.2-3b-Q8_0"), "--rpc", endpoints, "--gpu-only", "-c", 2048)
    plan = run.ready()
    assert len({device["endpoint"] for device in plan["devices"]} - {None}) == 2
    assert_buffers_match(plan)
    run.fill_context(plan["sequence_context"])


@both_backends
def test_the_free_memory_is_the_one_the_server_reports(machine, zoo, backend):
    endpoint, _ = machine("3090:4000").rpc_server()
    flags = ("--rpc", endpoint, "--gpu-only", "-c", 2048, "--backend", backend, "--verify", "--json")
    (device,) = machine().ggplan("plan", zoo("llama-3.2-3b-Q8_0"), *flags).json["devices"]
    assert device["free_bytes"] == (24576 - 450 - 4000 - 265) * MiB  # less the reserve, the tenant and the context


@both_backends
def test_a_server_that_dies_while_idle_is_named(machine, smollm2, backend):
    endpoints, second, process = two_cpu_servers(machine)
    run = machine().run(smollm2, "--backend", backend, "--rpc", endpoints, *OVER_TWO)
    run.ready()
    process.kill()
    assert run.wait() == 4
    assert f"The RPC server {second} died while serving" in run.err


def test_a_server_that_freezes_under_a_request_is_named(machine, smollm2):
    endpoints, second, process = two_cpu_servers(machine)
    run = machine().run(smollm2, "--rpc", endpoints, *OVER_TWO, "-b", 32, "--hang-timeout", 3)
    run.ready()
    process.send_signal(signal.SIGSTOP)
    with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
        run.post("/v1/completions", prompt="Hello", max_tokens=4)
    assert run.wait() == 4
    assert "hung" in run.err
    assert second in run.err
