"""Models on rigs that people build: dense, MoE and hybrid, on 1 to 8 unequal GPUs."""

from typing import NamedTuple


class Scenario(NamedTuple):
    model: str
    cards: list[str]
    context: int


_TABLE = """
llama-3.2-3b-Q8_0         4060                                     32768
llama-3.1-8b-Q4_K_M       p40,4090                                 8192
llama-3.1-8b-Q4_K_M       4060                                     32768
llama-3.1-8b-Q4_K_M       t4,3060,3080                             65536
mistral-7b-v0.1-BF16      3080ti                                   8192
mistral-7b-v0.1-BF16      4060ti,3080                              32768
phi-3-mini-128k-F16       3060,3090                                65536
phi-3-medium-128k-Q8_0    3080,4060                                16384
qwen3-32b-Q4_K_M          4090                                     32768
qwen3-32b-Q4_K_M          3060,3090                                16384
qwen3-32b-Q4_K_M          p40,5090                                 16384
qwen3-32b-Q4_K_M          4060ti                                   8192
gemma-3-27b-Q4_K_M        4060ti                                   16384
gemma-3-27b-Q4_K_M        3060,4060ti,t4,3080                      65536
gemma-3-27b-Q4_K_M        t4,3090                                  32768
llama-3.3-70b-Q4_K_M      3090,4090                                8192
llama-3.3-70b-Q4_K_M      3090,4090                                32768
llama-3.3-70b-Q4_K_M      p40,p40,5090                             16384
llama-3.3-70b-Q4_K_M      3060,3090                                8192
llama-3.3-70b-Q4_K_M      t4,3060,4060ti,3080,3090,4060            16384
mistral-large-2407-Q6_K   3090,3080                                3072
mistral-large-2407-Q6_K   p40,3090,4090,5090,3060                  8192
mistral-large-2407-Q6_K   p40,a100,4090                            16384
phi-3.5-moe-Q4_K_M        4060ti                                   8192
phi-3.5-moe-Q4_K_M        p40,3080                                 16384
qwen3-30b-a3b-Q4_K_M      3060                                     32768
qwen3-30b-a3b-Q4_K_M      4060,3080                                16384
qwen3-30b-a3b-Q4_K_M      p40,4090                                 32768
gpt-oss-20b-MXFP4         4060                                     32768
gpt-oss-20b-MXFP4         t4,3080ti                                65536
gpt-oss-120b-MXFP4        3090,3090                                32768
gpt-oss-120b-MXFP4        3060,5090                                16384
gpt-oss-120b-MXFP4        p40,p40,3090,4090                        32768
glm-4.5-air-Q4_K_M        4090                                     16384
glm-4.5-air-Q4_K_M        p40,3060,3090,5090                       32768
qwen3-235b-a22b-Q4_K_M    p40,4090,3060                            16384
qwen3-235b-a22b-Q4_K_M    a100,3090,p40,t4                         16384
deepseek-v3.1-Q4_K_M      3090,5090                                8192
deepseek-v3.1-Q4_K_M      p40,t4,3060,3090,4090,5090,a100,h100     16384
gemma-4-26b-a4b-Q4_K_M    3080                                     32768
gemma-4-26b-a4b-Q4_K_M    4060ti,3080ti                            65536
qwen3.5-35b-a3b-Q4_K_M    4060ti                                   65536
qwen3.5-35b-a3b-Q4_K_M    t4,3080,3060                             32768
nemotron-3-nano-30b-Q8_0  3090                                     32768
nemotron-3-nano-30b-Q8_0  p40,4060,4090                            65536
"""
SCENARIOS = [
    Scenario(model, cards.split(","), int(context))
    for model, cards, context in map(str.split, _TABLE.strip().split("\n"))
]

_SIXTEEN = "p40 t4 3060 3080 3080ti 3090 4060 4060ti 4090 5090 a100 h100 3090:2000 4090:5000 p40:900 3060:700"
LARGEST = [
    next(scenario for scenario in SCENARIOS if len(scenario.cards) == 8),
    Scenario("deepseek-v3.1-Q4_K_M", _SIXTEEN.split(), 16384),
    Scenario("qwen3-235b-a22b-Q4_K_M", _SIXTEEN.split(), 32768),
    Scenario("mistral-large-2407-Q6_K", _SIXTEEN.split(), 131072),
]
