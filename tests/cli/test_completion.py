import subprocess

import pytest

from tests.conftest import FIXTURES

# Calls whichever function the script registered, as bash does on Tab.
PRESS_TAB = """
COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
registered=$(complete -p ggplan); registered=${registered#*-F }
"${registered%% *}"; printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ggplan p", {"plan", "pick"}),
        ("ggplan inspect --te", {"--tensors"}),
        ("ggplan plan --gpu 3090 -ct", {"-ctk", "-ctv", "-ctkd", "-ctvd", "-ctxcp"}),
        ("ggplan run --backend ", {"llama-server", "python"}),
        ("ggplan plan gemma-3", {"gemma-3-27b-Q4_K_M.gguf"}),
        ("ggplan plan --cpu gemma-3", {"gemma-3-27b-Q4_K_M.gguf"}),
        ("ggplan plan -c 4096 -md llama-3.2", {"llama-3.2-3b-Q8_0.gguf"}),
    ],
)
def test_bash_completes(line, expected, cli):
    script = cli("--completion", "bash").out + PRESS_TAB
    offered = subprocess.check_output(["bash", "-s", *line.split(" ")], input=script, cwd=FIXTURES, text=True)
    assert set(offered.split()) == expected


@pytest.mark.parametrize("shell", ["zsh", "tcsh"])
def test_other_shells_get_a_script_with_the_flags(shell, cli):
    result = cli("--completion", shell)
    assert result.code == 0 and "gpu-only" in result.out
