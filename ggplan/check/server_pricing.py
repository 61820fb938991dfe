"""Prices a stock llama-server: every choice that ggplan would make is pinned to what the server does."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from ggplan.check.deployment import StockServer
from ggplan.check.server_fit import Fitter
from ggplan.check.sharing import usage_on
from ggplan.errors import UsageError
from ggplan.hardware.rig import Gpu, Rig
from ggplan.hardware.visibility import visible_gpus
from ggplan.memory.overhead import context_bytes
from ggplan.memory.usage import DeviceUsage
from ggplan.model.model import Workload
from ggplan.settings import Settings
from ggplan.solver.plan import Plan
from ggplan.units import format_size

_SLOTS, _BATCH, _UBATCH = 4, 2048, 512
_CACHE_RAM_MIB, _CHECKPOINTS = 8192, 32


def price_server(
    price: Callable[[Rig, Settings], Plan], workload: Workload, rig: Rig, settings: Settings, server: StockServer
) -> Plan:
    seen, notes = _as_the_server_sees(rig, settings, server.cuda_env)
    pinned = replace(_with_server_defaults(settings), devices=_devices(seen, settings), split_mode="layer", main_gpu=0)
    if settings.margin and len(settings.margin) == len(rig.gpus):  # they are in the rig's order
        pinned = replace(pinned, margin=tuple(settings.margin[rig.gpus.index(gpu)] for gpu in seen.gpus) or None)
    if settings.split_mode in ("row", "tensor"):
        pinned = replace(pinned, split_mode=settings.split_mode)  # for the planner to refuse by name
    pinned, changes = Fitter(workload, seen, pinned, server).run()
    plan = price(seen, pinned)
    if plan.workload.draft and settings.draft_devices is None and len(plan.devices) > 1:
        notes.append("llama-server spreads the draft over the GPUs, and it is priced on one. Give -devd to be exact.")
    if settings.devices is None and not settings.cpu:
        plan = _with_idle_contexts(plan, seen, notes)
    reasons = ("Priced as llama-server places it, with its own defaults.", *changes)
    return replace(plan, reasons=reasons, warnings=(*plan.warnings, *notes))


def _with_idle_contexts(plan: Plan, rig: Rig, notes: list[str]) -> Plan:
    """Without -dev, the server asks every visible GPU for its memory, which leaves a CUDA context on each."""
    devices = list(plan.devices)
    for gpu in rig.gpus:
        if not gpu.remote and not gpu.integrated and not usage_on(plan, gpu):
            name = f"CUDA{sum(not device.gpu.remote for device in devices)}"
            empty = {f"{part}_bytes": 0 for part in ("weights", "cache", "compute", "scratch", "margin")}
            devices.append(
                DeviceUsage(
                    name=name, gpu=gpu, slots=range(0), context_bytes=context_bytes(gpu), companions=(), **empty
                )
            )
            notes.append(
                f"The {gpu.model} gets no layer, yet loses {format_size(context_bytes(gpu))}. Give -dev to spare it."
            )
    return replace(plan, devices=tuple(devices))


def _with_server_defaults(settings: Settings) -> Settings:
    batch = settings.batch or _BATCH
    ubatch = min(batch, settings.ubatch or _UBATCH)
    return replace(
        settings,
        parallel=settings.parallel or _SLOTS,
        kv_unified=settings.parallel is None or bool(settings.kv_unified),
        batch=ubatch if settings.embeddings or settings.reranking else batch,
        ubatch=ubatch,
        n_cpu_moe=settings.n_cpu_moe or 0,
        n_cpu_ffn=settings.n_cpu_ffn or 0,
        cache_ram=_CACHE_RAM_MIB if settings.cache_ram is None else settings.cache_ram,
        ctx_checkpoints=_CHECKPOINTS if settings.ctx_checkpoints is None else settings.ctx_checkpoints,
        gpu_only=False,  # the server has no such rule; it is judged afterwards
    )


def _as_the_server_sees(rig: Rig, settings: Settings, env: Mapping[str, str]) -> tuple[Rig, list[str]]:
    """The rig's GPUs in CUDA's order under `env`, and only those remote ones that --rpc names."""
    local, notes = [gpu for gpu in rig.gpus if not gpu.remote], list[str]()
    if env or rig.described:
        chosen = f"{env.get('CUDA_VISIBLE_DEVICES')},{env.get('NVIDIA_VISIBLE_DEVICES')}"
        if "GPU-" in chosen and not all(gpu.uuid for gpu in local):
            raise UsageError("The command chooses GPUs by UUID, and the rig has none. Save it with `doctor --save`.")
        listed = _in_container(sorted(local, key=lambda gpu: gpu.pci_index), env.get("NVIDIA_VISIBLE_DEVICES", "all"))
        if (
            listed != (by_speed := visible_gpus(listed, {})[0])
            and not listed[0].uuid
            and "CUDA_DEVICE_ORDER" not in env
        ):
            notes.append(
                f"CUDA numbers the fastest card first, so the {by_speed[0].model} is taken as GPU 0. "
                "Set CUDA_DEVICE_ORDER=PCI_BUS_ID for the server to keep the rig's order."
            )
        local, hidden = visible_gpus(listed, env)
        notes += hidden if listed else ["The container is given no GPU. Add --gpus all."] * ("none" in chosen)
    remote = [gpu for endpoint in settings.rpc for gpu in rig.gpus if gpu.remote and gpu.remote.endpoint == endpoint]
    return replace(rig, gpus=(*local, *remote)), notes


def _in_container(gpus: list[Gpu], selection: str) -> list[Gpu]:
    chosen = set(selection.split(","))
    return [gpu for gpu in gpus if chosen & {"all", str(gpu.pci_index), gpu.uuid}]


def _devices(rig: Rig, settings: Settings) -> tuple[str, ...]:
    named = dict(zip(rig.device_names, rig.gpus, strict=True))
    discrete = [name for name, gpu in named.items() if not gpu.remote and not gpu.integrated]
    default = [name for name, gpu in named.items() if gpu.remote]
    default += discrete or [name for name, gpu in named.items() if not gpu.remote]
    devices = () if settings.cpu else tuple(map(str.upper, default if settings.devices is None else settings.devices))
    if unknown := next((name for name in devices if name not in named), None):
        raise UsageError(
            f"-dev names {unknown!r}, and the server sees {', '.join(named) or 'no GPU'}. Choose among them."
        )
    if settings.split_mode != "none" or not devices:
        return devices
    if settings.main_gpu >= len(devices):
        raise UsageError(f"-mg {settings.main_gpu} is beyond the {len(devices)} GPUs that the server sees. Lower it.")
    return () if settings.main_gpu < 0 else (devices[settings.main_gpu],)
