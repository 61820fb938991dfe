"""Turns the names in the settings into models."""

from ggplan.errors import UsageError
from ggplan.model.local import read_local
from ggplan.model.model import Model, Workload
from ggplan.model.roles import require_language_model, require_lora, require_projector
from ggplan.settings import Settings


def open_model(name: str) -> Model:
    return read_local(name)


def open_workload(settings: Settings) -> Workload:
    if settings.model is None:
        raise UsageError("No model was given. Name a GGUF file, or use -hf USER/REPO.")
    return Workload(
        require_language_model(open_model(settings.model)),
        require_projector(open_model(settings.mmproj)) if settings.mmproj else None,
        require_language_model(open_model(settings.draft_model)) if settings.draft_model else None,
        tuple(require_lora(open_model(lora.path)) for lora in settings.loras),
    )
