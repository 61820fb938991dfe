"""Rewrites ggplan/check/server_flags.txt from the help of the llama-server on the PATH."""

import re
import subprocess
from pathlib import Path

TARGET = Path(__file__).parent.parent / "ggplan" / "check" / "server_flags.txt"
HEADING = (
    "# llama-server's options, one a line: its flags, then its variable. Written by scripts/list_server_flags.py.\n"
)


def listing(help_text: str) -> str:
    lines = []
    for entry in re.split(r"^(?=--?\w)", help_text, flags=re.MULTILINE)[1:]:
        names = re.findall(r"-[\w.-]+", re.split(r"(?<![, ])\s", entry)[0])
        lines.append(" ".join(names + re.findall(r"\(env: (\w+)\)", entry)))
    return HEADING + "".join(f"{line}\n" for line in sorted(lines))


if __name__ == "__main__":
    TARGET.write_text(listing(subprocess.check_output(["llama-server", "--help"], text=True)))
