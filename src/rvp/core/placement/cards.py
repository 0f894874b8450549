"""Which of a machine's cards a task gets. A fleet has few distinct sets of cards, so each is judged once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rvp.core.gpus import Model, model_of, parse_model
from rvp.core.hardware import Gpu
from rvp.core.kinds import Isolation
from rvp.core.placement.facts import Shape
from rvp.core.pricing import PriceList

MAX_DEMANDS_KEPT = 256
FAULTS = ("gpu_count", "gpu_model", "gpu_memory", "cuda", "isolation")
NO_FAULT = len(FAULTS)


class Card(NamedTuple):
    list_micros: int
    model: Model
    cuda: tuple[int, ...]
    tiers: tuple[Isolation, ...]


Rig = tuple[Card, ...]  # Cheapest first, then smallest first: the better cards stay for those who need them.


class Choice(NamedTuple):
    tier: Isolation
    positions: tuple[int, ...]  # In the rig.
    list_micros: tuple[int, ...]


@dataclass
class Verdicts:
    """For one demand, by rig code."""

    choices: list[tuple[Choice, ...]]  # Strongest tier first.
    fault: NDArray[np.int8]  # An index into `FAULTS`, or `NO_FAULT`.
    usable: dict[Isolation, NDArray[np.bool_]]
    list_micros: dict[Isolation, NDArray[np.int64]]  # A row for each card asked for.


class Rigs:
    """Gives each distinct set of cards a code, so that a column can hold it."""

    def __init__(self, prices: PriceList) -> None:
        self._prices = prices
        self._cards: dict[tuple[object, ...], Card] = {}
        self._codes: dict[Rig, int] = {}
        self._rigs: list[Rig] = []
        self._verdicts: dict[tuple[object, ...], Verdicts] = {}

    def __len__(self) -> int:
        return len(self._rigs) + len(self._cards)

    def card(self, gpu: Gpu) -> Card:
        key = (gpu.name, gpu.memory_bytes, gpu.cuda, gpu.tiers)
        if key not in self._cards:
            model = model_of(gpu)
            self._cards[key] = Card(self._prices.of_gpu(model), model, _version(gpu.cuda), gpu.tiers)
        return self._cards[key]

    def in_order(self, gpus: tuple[Gpu, ...]) -> list[Gpu]:
        return sorted(gpus, key=lambda gpu: (self.card(gpu).list_micros, gpu.memory_bytes or 0, gpu.index))

    def code(self, gpus_in_order: list[Gpu]) -> int:
        rig = tuple(map(self.card, gpus_in_order))
        code = self._codes.setdefault(rig, len(self._rigs))
        if code == len(self._rigs):
            self._rigs.append(rig)
        return code

    def verdicts(self, shape: Shape) -> Verdicts:
        key = (shape.gpu_count, shape.gpu_models, shape.gpu_memory_bytes, shape.cuda, shape.isolation)
        known = self._verdicts.get(key)
        if known is None or len(known.choices) < len(self._rigs):
            if len(self._verdicts) >= MAX_DEMANDS_KEPT:
                self._verdicts.clear()
            known = self._verdicts[key] = self._judge_new_rigs(shape, known)
        return known

    def _judge_new_rigs(self, shape: Shape, known: Verdicts | None) -> Verdicts:
        judged = [_judge(rig, shape) for rig in self._rigs[len(known.choices) if known else 0 :]]
        new = Verdicts(
            [each for _, each in judged], np.array([fault for fault, _ in judged], np.int8), {}, {}
        )
        for tier in Isolation:
            picks = [next((c.list_micros for c in each if c.tier is tier), None) for each in new.choices]
            new.usable[tier] = np.array([pick is not None for pick in picks], np.bool_)
            table = np.array([pick or (0,) * shape.gpu_count for pick in picks], np.int64)
            new.list_micros[tier] = table.reshape(len(picks), shape.gpu_count).T.copy()
        if known is None:
            return new
        return Verdicts(
            known.choices + new.choices,
            np.hstack((known.fault, new.fault)),
            {tier: np.hstack((known.usable[tier], new.usable[tier])) for tier in Isolation},
            {tier: np.hstack((known.list_micros[tier], new.list_micros[tier])) for tier in Isolation},
        )


def _version(text: str | None) -> tuple[int, ...]:
    return tuple(map(int, text.split("."))) if text else ()


def _judge(rig: Rig, shape: Shape) -> tuple[int, tuple[Choice, ...]]:
    """The fault is the requirement that no card met. Where some did, but too few, it is the count."""
    models = [parse_model(name) for name in shape.gpu_models]
    tests: dict[str, Callable[[Card], bool]] = {
        "gpu_count": lambda card: True,
        "gpu_model": lambda card: not models or any(model.includes(card.model) for model in models),
        "gpu_memory": lambda card: (card.model.memory_bytes or 0) >= shape.gpu_memory_bytes,
        "cuda": lambda card: card.cuda >= _version(shape.cuda),
        "isolation": lambda card: any(tier.satisfies(shape.isolation) for tier in card.tiers),
    }
    fitting = list(range(len(rig)))
    for fault, test in tests.items():
        if not (fitting := [position for position in fitting if test(rig[position])]):
            return FAULTS.index(fault), ()
    choices = []
    for tier in Isolation:
        picked = tuple(position for position in fitting if tier in rig[position].tiers)[: shape.gpu_count]
        if tier.satisfies(shape.isolation) and len(picked) == shape.gpu_count:
            choices.append(Choice(tier, picked, tuple(rig[position].list_micros for position in picked)))
    return NO_FAULT if choices else FAULTS.index("gpu_count"), tuple(choices)
