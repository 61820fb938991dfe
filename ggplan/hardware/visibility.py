"""Which of NVML's GPUs CUDA shows, and in what order."""

from collections.abc import Mapping, Sequence

from ggplan.hardware.rig import Gpu


def visible_gpus(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> tuple[list[Gpu], list[str]]:
    """`gpus`, given in PCI order, as CUDA lists them; and notes on what was hidden."""
    ordered = list(gpus)
    if environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        # CUDA's "fastest first" is undocumented. Plans name GPUs by UUID, so only indices depend on this guess.
        ordered.sort(key=lambda gpu: -gpu.sm_count)
    selection = environ.get("CUDA_VISIBLE_DEVICES")
    if selection is None:
        return ordered, []
    chosen: list[Gpu] = []
    for entry in (entry.strip() for entry in selection.split(",")):
        matches = [
            gpu
            for index, gpu in enumerate(ordered)
            if entry == str(index) or (entry.startswith(("GPU-", "MIG-")) and (gpu.uuid or "").startswith(entry))
        ]
        if len(matches) != 1:
            if not chosen:
                return [], [f"CUDA_VISIBLE_DEVICES={selection} hides every GPU."]
            return chosen, [f"CUDA_VISIBLE_DEVICES names no GPU at {entry!r}; CUDA ignores the list from there on."]
        if matches[0] in chosen:
            return [], [f"CUDA_VISIBLE_DEVICES={selection} repeats a GPU, which hides them all."]
        chosen += matches
    return chosen, []
