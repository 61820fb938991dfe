"""A plan, for people: a memory bar per device, the verdict, and the command."""

import sys
from collections.abc import Sequence

from ggplan.backend.arguments import server_args, server_env
from ggplan.cli.output import Line, Span, has_unicode, shorten, table, width, wrap
from ggplan.memory.usage import DeviceUsage, HostUsage
from ggplan.solver.plan import Advice, Comparison, CurvePoint, Plan, Rate
from ggplan.text import shell_word
from ggplan.units import GiB, MiB, format_size

# Each part has its own glyph as well as its own colour, so that the bars read in a pipe.
_PARTS = {
    "weights": ("█", "#", "blue"),
    "cache": ("▓", "=", "magenta"),
    "compute": ("▒", "+", "yellow"),
    "overhead": ("░", "~", "cyan"),
    "free": ("·", ".", "bright_black"),
    "over": ("!", "!", "bold red"),
}
_CURVE_COLUMNS = 30


def plan_view(plan: Plan) -> list[Line]:
    """Everything that `ggplan plan` prints."""
    lines = summary_view(plan)
    if plan.advice and plan.fits:
        lines += _curve(plan.advice.curve, plan.sequence_context)
    if plan.fits:
        lines += ["", [Span("Run it with `ggplan run` and the same flags, or paste:", "bold")], *command_lines(plan)]
    return lines


def summary_view(plan: Plan) -> list[Line]:
    """The bars, the verdict and any remedies."""
    model = plan.model
    facts = f"  {shorten(model.architecture, 16)}, {model.quantization}, {format_size(model.weights_bytes)}"
    lines: list[Line] = [[Span(shorten(model.name, width() - len(facts)), "bold"), Span(facts, "dim")], ""]
    for device in plan.devices:
        card = device.gpu.model.removeprefix("NVIDIA ").removeprefix("GeForce ")
        lines += _device(
            plan, device.name, f"{card} at {device.gpu.remote.endpoint}" if device.gpu.remote else card, device
        )
    lines += _device(plan, "Host", "RAM", plan.host)
    lines += ["", *_verdict(plan)]
    if plan.advice:
        lines += _advice(plan, plan.advice)
    if plan.comparisons:
        lines += ["", *comparison_view(plan.comparisons)]
    return lines


def comparison_view(comparisons: Sequence[Comparison]) -> list[Line]:
    rows = [
        (device, kind, f"{predicted / MiB:,.1f}", f"{measured / MiB:,.1f}", f"{(measured - predicted) / MiB:+,.1f}")
        for device, kind, predicted, measured in comparisons
    ]
    return table(("Device", "MiB", "predicted", "measured", "difference"), rows, left=2)


def command_lines(plan: Plan) -> list[str]:
    """The llama-server command, broken between flags to fit the terminal."""
    pieces = [f"{name}={shell_word(value)}" for name, value in server_env(plan).items()] + ["llama-server"]
    address = {"--host": plan.launch.host, "--port": plan.launch.port}
    for word in (*server_args(plan), *(str(word) for pair in address.items() if pair[1] for word in pair)):
        if word.startswith("-"):
            pieces.append(shell_word(word))
        else:
            pieces[-1] += f" {shell_word(word)}"
    lines = [f"  {pieces[0]}"]
    for piece in pieces[1:]:
        if len(lines[-1]) + len(piece) + 3 > width():
            lines[-1] += " \\"
            lines.append(" ")
        lines[-1] += f" {piece}"
    return [part for line in lines for part in _break_at_commas(line)]


def _break_at_commas(line: str) -> list[str]:
    """Continues a long list of UUIDs or overrides on the next line. The shell joins the halves into one word."""
    cut = line.rfind(",", 0, width() - 2) + 1
    if len(line) <= width() or not cut or "$'" in line or '"\'"' in line:
        return [line]
    quote = "'" * (line.count("'", 0, cut) % 2)
    return [f"{line[:cut]}{quote}\\", *_break_at_commas(quote + line[cut:])]


def _glyph(part: str, count: int = 1) -> Span:
    unicode, ascii, style = _PARTS[part]
    return Span((unicode if has_unicode(sys.stdout) else ascii) * count, style)


def _device(plan: Plan, name: str, card: str, usage: DeviceUsage | HostUsage) -> list[Line]:
    sizes = {"weights": usage.weights_bytes, "cache": usage.cache_bytes, "compute": usage.compute_bytes}
    sizes["overhead"] = usage.used_bytes - sum(sizes.values())
    if isinstance(usage, HostUsage):
        sizes["cache"] += usage.prompt_cache_bytes
        sizes["overhead"] -= usage.prompt_cache_bytes
    short = usage.headroom_bytes < 0
    room = f"{format_size(abs(usage.headroom_bytes))} {'short' if short else 'headroom'}"
    if isinstance(usage, DeviceUsage) and usage.margin_bytes and not short:
        room += f" + {format_size(usage.margin_bytes)} margin"
    title = shorten(f"{card}  {_layers(plan, usage.slots)}", width() - len(room) - 9).ljust(width() - len(room) - 7)
    amount = f"{usage.used_bytes / GiB:.1f} / {usage.free_bytes / GiB:.1f} GiB".rjust(18)
    legend = [span for part, size in sizes.items() if size for span in (_glyph(part), f" {part} {_brief(size)}  ")]
    lines: list[Line] = [
        [Span(name.ljust(7), "bold"), title, Span(room, "bold red" if short else "green")],
        [" " * 7, *_bar(sizes, usage.free_bytes, width() - 7 - len(amount)), amount],
        [" " * 7, *legend],
    ]
    if isinstance(usage, DeviceUsage) and usage.companions:
        lines += wrap("of which " + ", ".join(f"{part} {_brief(size)}" for part, size in usage.companions), " " * 7)
    return lines


def _brief(size: int) -> str:
    return format_size(size).replace(" ", "").removesuffix("iB")


def _layers(plan: Plan, slots: range) -> str:
    output = max([plan.host.slots.stop, *(device.slots.stop for device in plan.devices)]) - 1
    blocks = [slot for slot in slots if slot != output]
    named = [] if not blocks else [f"layers {blocks[0]}-{blocks[-1]}" if blocks[1:] else f"layer {blocks[0]}"]
    return " + ".join(named + ["output"] * (output in slots)) or "no layers"


def _bar(sizes: dict[str, int], free: int, columns: int) -> list[Span]:
    scale = columns / max(free, sum(sizes.values()), 1)
    counts = {part: max(1, round(size * scale)) for part, size in sizes.items() if size}
    while sum(counts.values()) > columns:
        counts[max(counts, key=lambda part: counts[part])] -= 1
    cells = [part for part, count in counts.items() for _ in range(count)]
    if sum(sizes.values()) > free:
        cells = cells[: min(columns - 1, round(free * scale))]
    cells += ["over" if sum(sizes.values()) > free else "free"] * (columns - len(cells))
    return [_glyph(part, cells.count(part)) for part in dict.fromkeys(cells)]


def _speed(tokens_per_second: float) -> str:
    return f"{tokens_per_second:.1f}" if tokens_per_second < 10 else f"{float(f'{tokens_per_second:.3g}'):,.0f}"


def _range(rate: Rate) -> str:
    return f"~{_speed(rate.estimate)} tokens/s ({_speed(rate.low)}-{_speed(rate.high)})"


def _labelled(label: str, text: str, style: str = "bold") -> list[Line]:
    first, *rest = wrap(text, label.ljust(7) if len(label) < 7 else f"{label} ", " " * 7)
    return [[Span(label, style), first[len(label) :]], *rest]


def _verdict(plan: Plan) -> list[Line]:
    sequences = "1 sequence" if plan.parallel == 1 else f"{plan.parallel} sequences of up to {plan.sequence_context:,}"
    asked = f"{plan.context:,} tokens of context, {sequences}."
    if not plan.fits:
        refusals = (line for refusal in plan.refusals for line in wrap(refusal, " " * 7))
        return [*_labelled("Does not fit", f"with {asked}", "bold red"), *refusals]
    speed = plan.speed
    return [
        *_labelled("Fits", f"{asked} Confidence: {plan.confidence}.", "bold green"),
        *_labelled("Speed", f"{_range(speed.decode)} at depth {speed.depth:,}, modelled."),
        *wrap(f"Prompts {_range(speed.prefill)}.", " " * 7),
        *(_labelled("Why", " ".join(plan.reasons)) if plan.reasons else ()),
    ]


def _advice(plan: Plan, advice: Advice) -> list[Line]:
    limits = [f"context up to {advice.max_context:,}" if advice.max_context else "no context fits"]
    if plan.devices and advice.max_context_on_gpu < advice.max_context:
        on_gpu = f"{advice.max_context_on_gpu:,}" if advice.max_context_on_gpu else "none"
        limits[0] += f" ({on_gpu} with all layers on the GPUs)"
    if advice.max_parallel:
        limits.append(f"up to {advice.max_parallel} sequence{'s' * (advice.max_parallel > 1)} of this length")
    lines = _labelled("Limits", f"{'; '.join(limits)}.")
    options = [f"{' '.join(map(shell_word, remedy.args))}: {remedy.summary}" for remedy in advice.remedies]
    for index, option in enumerate((*options, *advice.suggestions)):
        lines += _labelled("" if index else "Try", option)
    return lines


def _curve(points: Sequence[CurvePoint], chosen: int) -> list[Line]:
    fastest = max((point.tokens_per_second or 0 for point in points), default=0)
    if len(points) < 2 or not fastest:
        return []
    lines: list[Line] = ["", [Span("Context against tokens/s, at half depth", "bold")]]
    for point in points:
        if point.tokens_per_second is None:
            lines.append([f"{point.context:>10,} ", Span("does not fit", "red")])
            continue
        bar = _glyph(
            "weights" if point.on_gpu else "compute", max(1, round(point.tokens_per_second / fastest * _CURVE_COLUMNS))
        )
        notes = ("" if point.on_gpu else "  spills") + ("  < this plan" if point.context == chosen else "")
        lines.append([f"{point.context:>10,} ", bar, f" {_speed(point.tokens_per_second)}", Span(notes, "dim")])
    return lines
