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
MAX_CHOICES = 2 * len(Isolation)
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

    choices: list[tuple[Choice, ...]]  # In order of preference.
    fault: NDArray[np.int8]  # An index into `FAULTS`, or `NO_FAULT`.
    choice_count: NDArray[np.int8]
    list_micros: NDArray[np.int64]  # By choice, card and rig.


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
        choices = [each for _, each in judged]
        fault = np.array([fault for fault, _ in judged], np.int8)
        choice_count = np.array([len(each) for each in choices], np.int8)
        list_micros = np.zeros((MAX_CHOICES, shape.gpu_count, len(choices)), np.int64)
        for code, each in enumerate(choices):
            for preference, choice in enumerate(each):
                list_micros[preference, :, code] = choice.list_micros
        if known is None:
            return Verdicts(choices, fault, choice_count, list_micros)
        return Verdicts(
            known.choices + choices,
            np.concatenate((known.fault, fault)),
            np.concatenate((known.choice_count, choice_count)),
            np.concatenate((known.list_micros, list_micros), axis=2),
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
    choices: dict[tuple[int, ...], Choice] = {}
    for tier in Isolation:
        usable = tuple(position for position in fitting if tier in rig[position].tiers)
        if tier.satisfies(shape.isolation) and len(usable) >= shape.gpu_count:
            # An owner's minimum can put a cheap card over twice its list price, and leave a dear one under.
            for picked in (usable[: shape.gpu_count], usable[-shape.gpu_count :]):
                list_micros = tuple(rig[position].list_micros for position in picked)
                choices.setdefault(list_micros, Choice(tier, picked, list_micros))
    return NO_FAULT if choices else FAULTS.index("gpu_count"), tuple(choices.values())
