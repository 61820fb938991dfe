"""Writes fixtures/: the zoo's headers, with no tokenizer and no weights.

Usage: python -m scripts.write_fixtures [FOLDER]
"""

import sys
from pathlib import Path

from scripts.simgpu.zoo import MODELS

FIXTURES = Path(__file__).parent.parent / "fixtures"


def write_fixtures(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in MODELS.items():
        model.write(name, None, folder)


def first_shard(folder: Path, name: str) -> Path:
    single = folder / f"{name}.gguf"
    return single if single.exists() else next(folder.glob(f"{name}-00001-of-*.gguf"))


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]) if sys.argv[1:] else FIXTURES)
