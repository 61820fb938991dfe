"""NVIDIA cards from Pascal to Blackwell, by their makers' figures."""

import re
from typing import NamedTuple

from ggplan.errors import UsageError, did_you_mean


class Card(NamedTuple):
    name: str
    total_mib: int  # as nvidia-smi shows it
    bandwidth_gb: int
    capability: tuple[int, int]
    sm_count: int
    pcie_generation: int
    pcie_lanes: int = 16
    integrated: bool = False


_GTX, _RTX = "NVIDIA GeForce GTX ", "NVIDIA GeForce RTX "

# Where cards share a short name, the first listed is the one that the short name means.
CARDS = (
    Card(_GTX + "1060 6GB", 6144, 192, (6, 1), 10, 3),
    Card(_GTX + "1070", 8192, 256, (6, 1), 15, 3),
    Card(_GTX + "1070 Ti", 8192, 256, (6, 1), 19, 3),
    Card(_GTX + "1080", 8192, 320, (6, 1), 20, 3),
    Card(_GTX + "1080 Ti", 11264, 484, (6, 1), 28, 3),
    Card("Tesla P4", 7680, 192, (6, 1), 20, 3),
    Card("Tesla P40", 24576, 347, (6, 1), 30, 3),
    Card("Tesla P100 16GB", 16384, 732, (6, 0), 56, 3),
    Card("Tesla V100 16GB", 16384, 900, (7, 0), 80, 3),
    Card("Tesla V100 32GB", 32768, 900, (7, 0), 80, 3),
    Card("Tesla T4", 15360, 320, (7, 5), 40, 3),
    Card(_GTX + "1650", 4096, 128, (7, 5), 14, 3),
    Card(_GTX + "1660 SUPER", 6144, 336, (7, 5), 22, 3),
    Card(_RTX + "2060 6GB", 6144, 336, (7, 5), 30, 3),
    Card(_RTX + "2060 12GB", 12288, 336, (7, 5), 34, 3),
    Card(_RTX + "2060 SUPER", 8192, 448, (7, 5), 34, 3),
    Card(_RTX + "2070", 8192, 448, (7, 5), 36, 3),
    Card(_RTX + "2070 SUPER", 8192, 448, (7, 5), 40, 3),
    Card(_RTX + "2080", 8192, 448, (7, 5), 46, 3),
    Card(_RTX + "2080 SUPER", 8192, 496, (7, 5), 48, 3),
    Card(_RTX + "2080 Ti", 11264, 616, (7, 5), 68, 3),
    Card("NVIDIA TITAN RTX", 24576, 672, (7, 5), 72, 3),
    Card("Quadro RTX 8000", 49152, 672, (7, 5), 72, 3),
    Card(_RTX + "3050", 8192, 224, (8, 6), 20, 4, 8),
    Card(_RTX + "3060 12GB", 12288, 360, (8, 6), 28, 4),
    Card(_RTX + "3060 Ti", 8192, 448, (8, 6), 38, 4),
    Card(_RTX + "3070", 8192, 448, (8, 6), 46, 4),
    Card(_RTX + "3070 Ti", 8192, 608, (8, 6), 48, 4),
    Card(_RTX + "3080 10GB", 10240, 760, (8, 6), 68, 4),
    Card(_RTX + "3080 12GB", 12288, 912, (8, 6), 70, 4),
    Card(_RTX + "3080 Ti", 12288, 912, (8, 6), 80, 4),
    Card(_RTX + "3090", 24576, 936, (8, 6), 82, 4),
    Card(_RTX + "3090 Ti", 24564, 1008, (8, 6), 84, 4),
    Card("NVIDIA RTX A2000 12GB", 12282, 288, (8, 6), 26, 4),
    Card("NVIDIA RTX A4000", 16376, 448, (8, 6), 48, 4),
    Card("NVIDIA RTX A4500", 20470, 640, (8, 6), 56, 4),
    Card("NVIDIA RTX A5000", 24564, 768, (8, 6), 64, 4),
    Card("NVIDIA RTX A6000", 49140, 768, (8, 6), 84, 4),
    Card("NVIDIA A10", 23028, 600, (8, 6), 72, 4),
    Card("NVIDIA A10G", 23028, 600, (8, 6), 80, 4),
    Card("NVIDIA A30", 24576, 933, (8, 0), 56, 4),
    Card("NVIDIA A40", 46068, 696, (8, 6), 84, 4),
    Card("NVIDIA A100 80GB", 81920, 2039, (8, 0), 108, 4),
    Card("NVIDIA A100 40GB", 40960, 1555, (8, 0), 108, 4),
    Card(_RTX + "4060", 8188, 272, (8, 9), 24, 4, 8),
    Card(_RTX + "4060 Ti 16GB", 16380, 288, (8, 9), 34, 4, 8),
    Card(_RTX + "4060 Ti 8GB", 8188, 288, (8, 9), 34, 4, 8),
    Card(_RTX + "4070", 12282, 504, (8, 9), 46, 4),
    Card(_RTX + "4070 SUPER", 12282, 504, (8, 9), 56, 4),
    Card(_RTX + "4070 Ti", 12282, 504, (8, 9), 60, 4),
    Card(_RTX + "4070 Ti SUPER", 16376, 672, (8, 9), 66, 4),
    Card(_RTX + "4080", 16376, 717, (8, 9), 76, 4),
    Card(_RTX + "4080 SUPER", 16376, 736, (8, 9), 80, 4),
    Card(_RTX + "4090", 24564, 1008, (8, 9), 128, 4),
    Card("NVIDIA RTX 4000 Ada", 20475, 360, (8, 9), 48, 4),
    Card("NVIDIA RTX 5000 Ada", 32760, 576, (8, 9), 100, 4),
    Card("NVIDIA RTX 6000 Ada", 49140, 960, (8, 9), 142, 4),
    Card("NVIDIA L4", 23034, 300, (8, 9), 58, 4),
    Card("NVIDIA L40", 46068, 864, (8, 9), 142, 4),
    Card("NVIDIA L40S", 46068, 864, (8, 9), 142, 4),
    Card("NVIDIA H100 80GB", 81559, 3352, (9, 0), 132, 5),
    Card("NVIDIA H100 PCIe", 81559, 2000, (9, 0), 114, 5),
    Card("NVIDIA H100 NVL", 95830, 3900, (9, 0), 132, 5),
    Card("NVIDIA H200", 143771, 4800, (9, 0), 132, 5),
    Card(_RTX + "5060", 8151, 448, (12, 0), 30, 5, 8),
    Card(_RTX + "5060 Ti 16GB", 16311, 448, (12, 0), 36, 5, 8),
    Card(_RTX + "5060 Ti 8GB", 8151, 448, (12, 0), 36, 5, 8),
    Card(_RTX + "5070", 12227, 672, (12, 0), 48, 5),
    Card(_RTX + "5070 Ti", 16303, 896, (12, 0), 70, 5),
    Card(_RTX + "5080", 16303, 960, (12, 0), 84, 5),
    Card(_RTX + "5090", 32607, 1792, (12, 0), 170, 5),
    Card("NVIDIA RTX PRO 6000", 97887, 1792, (12, 0), 188, 5),
    Card("NVIDIA B200", 183359, 8000, (10, 0), 148, 5),
    Card("NVIDIA GB10", 122570, 273, (12, 1), 48, 5, integrated=True),
    Card("NVIDIA Jetson AGX Orin 64GB", 62840, 205, (8, 7), 16, 4, integrated=True),
    Card("NVIDIA Jetson AGX Thor", 125772, 273, (11, 0), 20, 5, integrated=True),
)

_NOISE = re.compile(r"nvidia|geforce|tesla|quadro|jetson|agx|[gr]tx|generation|blackwell|sxm\d?|hbm\de?|[\s_-]")
_MEMORY = re.compile(r"(?:^|[\s_-])(\d{1,3})\s*g(?:i?b)?\b", re.IGNORECASE)


def _parts(name: str) -> tuple[str, int | None]:
    """ "RTX 4060 Ti 16GB" gives "4060ti" and 16."""
    memory = _MEMORY.search(name)
    return _NOISE.sub("", _MEMORY.sub(" ", name).lower()), int(memory[1]) if memory else None


def variants_of(name: str) -> list[Card]:
    """The cards that `name` could mean, the likeliest first."""
    key, gigabytes = _parts(name)
    for wanted in (key, key.removesuffix("pcie")):
        if cards := [card for card in CARDS if _parts(card.name)[0] == wanted]:
            # Makers round up: a T4's "16GB" shows as 15,360 MiB.
            return [card for card in cards if not gigabytes or 0.92 <= card.total_mib / 1024 / gigabytes <= 1.01]
    return []


def find_card(name: str) -> Card:
    if cards := variants_of(name):
        return cards[0]
    hint = did_you_mean(_parts(name)[0], (_parts(card.name)[0] for card in CARDS))
    raise UsageError(f"Unknown card {name!r}.{hint} A card that is not listed can be given by its memory, as 24GiB.")
