"""Whole layers over the GPUs, fastest card first, with compute buffers on the safe side."""

from dataclasses import replace

from ggplan.hardware.rig import Rig
from ggplan.memory.usage import DeviceUsage, HostUsage
from ggplan.model.ggml_types import TYPES
from ggplan.model.model import Workload, block_of
from ggplan.settings import Settings
from ggplan.solver.plan import Advice, Plan, Rate, Speed
from ggplan.units import MiB, format_size, pad


def make_plan(workload: Workload, rig: Rig, settings: Settings, *, advise: bool = True) -> Plan:
    """The fastest plan that keeps what `settings` pins. With `advise`, also its limits and remedies."""
    model = workload.model
    blocks = model.number("block_count")
    parallel = settings.parallel if isinstance(settings.parallel, int) else 1
    asked = settings.context if isinstance(settings.context, int) else 0
    context = pad(asked or min(8192, model.number("context_length")), 256)
    ubatch = settings.ubatch or 512
    heads = model.number("attention.head_count", 1)
    width = model.number("attention.key_length", model.number("embedding_length") // heads)
    width *= model.number("attention.head_count_kv", heads)
    kv = context * sum(TYPES[kind.upper()].row_bytes(width) for kind in (settings.cache_type_k, settings.cache_type_v))
    weights = [0] * (blocks + 1)
    for name, tensor in model.tensors.items():
        block, _ = block_of(name)
        if name != "token_embd.weight" or "output.weight" not in model.tensors:
            weights[blocks if block is None else block] += pad(tensor.nbytes, 128)
    cache = [kv] * blocks + [0]
    compute = 16 * ubatch * (model.number("feed_forward_length") + 4 * model.number("embedding_length") + context)

    devices: list[DeviceUsage] = []
    end, floor = blocks + 1, max(0, blocks + 1 - (999 if settings.gpu_layers is None else settings.gpu_layers))
    gpus = [] if settings.cpu else sorted(rig.gpus, key=lambda gpu: -gpu.bandwidth)
    for gpu in gpus:
        context_bytes, margin = gpu.context_bytes or (4 * gpu.sm_count + 40) * MiB, (settings.margin or [256 * MiB])[0]
        room, start = gpu.free_bytes - compute - context_bytes - 128 * MiB - gpu.correction_bytes - margin, end
        forced = settings.gpu_layers is not None and gpu is gpus[-1]
        while start > floor and (forced or sum(weights[start - 1 : end]) + sum(cache[start - 1 : end]) <= room):
            start -= 1
        if start < end:
            usage = DeviceUsage(
                name="", gpu=gpu, slots=range(start, end), weights_bytes=sum(weights[start:end]),
                cache_bytes=sum(cache[start:end]), compute_bytes=compute, context_bytes=context_bytes,
                scratch_bytes=128 * MiB + gpu.correction_bytes, margin_bytes=margin,
            )  # fmt: skip
            devices.insert(0, usage)
            end = start
    devices = [replace(device, name=f"CUDA{index}") for index, device in enumerate(devices)]
    mapped = sum(weights[:end]) + model.tensors["token_embd.weight"].nbytes
    host = HostUsage(
        free_bytes=rig.host.free_bytes, slots=range(end), weights_bytes=mapped, mapped_bytes=mapped,
        cache_bytes=sum(cache[:end]), compute_bytes=compute,
    )  # fmt: skip
    refusals = [f"{d.name} is short by {format_size(-d.headroom_bytes)}." for d in devices if d.headroom_bytes < 0]
    if end and settings.gpu_only:
        refusals.append(f"{end} layers would be on the host.")
    rate = 0.6 / (sum(d.weights_bytes / d.gpu.bandwidth for d in devices) + sum(weights[:end]) / rig.host.bandwidth)
    launch = replace(
        settings, model=model.path, context=context, parallel=parallel, kv_unified=bool(settings.kv_unified),
        batch=settings.batch or max(2048, ubatch), ubatch=ubatch, flash_attn=settings.flash_attn is not False,
        gpu_layers=blocks + 1 - end, tensor_split=tuple(float(len(d.slots)) for d in devices) or None,
        devices=tuple(device.name for device in devices), load_mode=settings.load_mode or "mmap", cache_ram=0,
        ctx_checkpoints=0,
    )  # fmt: skip
    return Plan(
        workload=workload, rig=rig, settings=settings, launch=launch, context=context, parallel=parallel,
        sequence_context=context // parallel, devices=tuple(devices), host=host, on_gpu=not end,
        speed=Speed(Rate(rate, rate * 0.7, rate * 1.3), Rate(rate * 20, rate * 10, rate * 40), context // 2),
        refusals=tuple(refusals), warnings=rig.notes, confidence="estimated",
        advice=Advice(context, 0 if end else context, parallel) if advise else None,
    )  # fmt: skip
