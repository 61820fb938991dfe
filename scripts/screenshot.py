"""Runs the README's first command in a pseudo-terminal, and writes what it printed to docs/plan.svg.

Usage: python -m scripts.screenshot
"""

import io
import os
import pty
import subprocess
import sys
import termios
from collections.abc import Sequence
from contextlib import chdir, suppress
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

ROOT = Path(__file__).parent.parent
PICTURE = ROOT / "docs" / "plan.svg"
COMMAND = "plan fixtures/llama-3.3-70b-Q4_K_M.gguf --gpu 3090 --gpu 4090 --ram 64GiB -c 16384"
COLUMNS = 80

_COLOURS = [tuple(bytes.fromhex(rgb)) for rgb in "6e7681 ff7b72 3fb950 d29922 58a6ff bc8cff 39c5cf e6edf3".split()]  # noqa: SIM905
_THEME = TerminalTheme((13, 17, 23), (230, 237, 243), _COLOURS)  # type: ignore[arg-type]
# Rich's own template loads a font from a CDN.
_TEMPLATE = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg" xml:space="preserve">
<style>
.{unique_id}-matrix {{ font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace; white-space: pre }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


def run_in_terminal(args: Sequence[str], **variables: str) -> str:
    """The stdout of `ggplan ARGS` on a colour terminal of 80 columns."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "COLUMNS")}
    env = inherited | {"TERM": "xterm-256color", "PYTHONIOENCODING": "utf-8"} | variables
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (50, COLUMNS))
    output = b""
    with subprocess.Popen([sys.executable, "-m", "ggplan", *args], stdout=terminal, env=env) as process:
        os.close(terminal)
        with open(screen, "rb", buffering=0) as file, suppress(OSError):  # Linux ends a pty with EIO
            while chunk := file.read(4096):
                output += chunk
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return output.decode().replace("\r\n", "\n")


def picture() -> str:
    with chdir(ROOT):
        output = run_in_terminal(COMMAND.split())
    console = Console(file=io.StringIO(), width=COLUMNS, record=True)
    console.print(Text(f"$ ggplan {COMMAND}".replace(" --gpu", " \\\n    --gpu", 1), "dim"))
    console.print(Text.from_ansi(output.rstrip()))
    return console.export_svg(title="", theme=_THEME, code_format=_TEMPLATE, unique_id="plan", font_aspect_ratio=0.602)


if __name__ == "__main__":
    PICTURE.write_text(picture(), encoding="utf-8")
