"""The step of action.yml that runs `ggplan check`. Inputs arrive as variables, so that no shell reads them."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

from ggplan.cli.main import main


def append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8") as file:
        file.write(text)


def check() -> int:
    folder = Path(tempfile.mkdtemp(prefix="ggplan-", dir=os.environ["RUNNER_TEMP"]))
    reports = {"json": folder / "report.json", "junit": folder / "junit.xml", "markdown": folder / "summary.md"}
    args = [f"--report={kind}={path}" for kind, path in reports.items()]
    args += [file] if (file := os.environ.get("INPUT_FILE")) else []
    args += [f"--baseline={baseline}"] if (baseline := os.environ.get("INPUT_BASELINE")) else []
    try:
        args += shlex.split(os.environ.get("INPUT_ARGS", ""))
    except ValueError as error:
        print(f"error: Cannot read the input `args`: {str(error).lower()}. Check its quotes.", file=sys.stderr)
        return 2
    code = main(["check", *args])
    if reports["markdown"].exists():  # a mistake in the files leaves only its message in the log
        append("GITHUB_STEP_SUMMARY", reports["markdown"].read_text(encoding="utf-8"))
        append("GITHUB_OUTPUT", f"report={reports['json']}\njunit={reports['junit']}\n")
    return code


if __name__ == "__main__":
    sys.exit(check())
