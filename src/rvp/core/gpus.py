"""GPU models as drivers report them and as renters type them."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache

from rvp.core.hardware import Gpu
from rvp.core.units import GIB, MIB, format_size

# With ECC on, these cards keep a sixteenth of their memory back and report the rest.
_ECC_SIZES_GIB = (16, 24, 32, 48)
_ECC_LEAST_SHARE = 0.925

_MEMORY = re.compile(r"(?<![0-9a-z])([0-9]{1,4}) ?(?:gi?b?|гб|(mi?b))(?![0-9a-z])", re.IGNORECASE)
_MAKER = re.compile(r"\b(nvidia|geforce|tesla|generation|gpu)\b", re.IGNORECASE)
_WORD = re.compile(
    r"nvidia|geforce|quadro|rtx|gtx|gt(?=[0-9])|ti(?!tan)|super|laptop|mobile|(?:sxm|hbm)[0-9]?e?"
    r"|[a-z]{0,2}[0-9]+|[^\W\d_]+"
)
_NOISE = frozenset({"nvidia", "geforce", "tesla", "quadro", "generation", "gpu", "with", "design", "edition"})
_SERIES = frozenset({"rtx", "gtx"})
_SYNONYMS = {"mobile": "laptop", "notebook": "laptop"}
_PACKAGING = re.compile(r"sxm|hbm|pcie|nvl|lhr|blackwell|workstation|server")


@dataclass(frozen=True)
class Model:
    """`words` tell one model from another. A name may add packaging and memory, or leave them open."""

    words: frozenset[str]
    packaging: frozenset[str]
    memory_bytes: int | None

    @property
    def detail(self) -> int:
        return len(self.packaging) + (self.memory_bytes is not None)

    def includes(self, other: "Model") -> bool:
        return (
            self.words == other.words
            and all(any(has.startswith(word) for has in other.packaging) for word in self.packaging)
            and self.memory_bytes in (None, other.memory_bytes)
        )


@lru_cache(maxsize=4096)
def parse_model(name: str) -> Model:
    memory = _MEMORY.search(name)
    words = {_SYNONYMS.get(word, word) for word in _WORD.findall(_MEMORY.sub(" ", name).lower())} - _NOISE
    if "titan" not in words:  # A Titan RTX and a GTX Titan differ in nothing else.
        words -= _SERIES
    packaging = frozenset(filter(_PACKAGING.match, words))
    memory_bytes = nominal_memory(int(memory[1]) * (MIB if memory[2] else GIB)) if memory else None
    return Model(frozenset(words - packaging), packaging, memory_bytes)


def model_of(gpu: Gpu) -> Model:
    named = parse_model(gpu.name)
    return Model(named.words, named.packaging, nominal_memory(gpu.memory_bytes) or named.memory_bytes)


def nominal_memory(reported_bytes: int | None) -> int:
    """The size that a card is sold as, which is a little more than its driver reports. 0 when unknown."""
    gib = (reported_bytes or 0) / GIB
    if gib < 0.9:
        return reported_bytes or 0
    sold = next((size for size in _ECC_SIZES_GIB if size * _ECC_LEAST_SHARE <= gib <= size), None)
    return (sold or math.ceil(gib - 0.05)) * GIB


def describe_gpu(gpu: Gpu) -> str:
    """Such as "RTX 4090 24 GB". Typed as a model, it matches this card."""
    name = " ".join(_MAKER.sub(" ", _MEMORY.sub(" ", gpu.name)).replace("-", " ").split()) or "GPU"
    memory_bytes = model_of(gpu).memory_bytes
    return f"{name} {format_size(memory_bytes)}" if memory_bytes else name
