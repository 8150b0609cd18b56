"""What `whynan inspect` found in checkpoints, as frozen data."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Part(Enum):
    """What a value is to the run that saved it."""

    MODEL = auto()
    """A weight or a buffer, or any tensor that is not known to be something else."""
    OPTIMIZER = auto()
    BOOKKEEPING = auto()
    """A metric or a setting, such as the best loss so far."""


class Flaw(Enum):
    """Why a tensor makes its checkpoint unfit to resume from. The worst comes first."""

    NON_FINITE = auto()
    NEGATIVE_VARIANCE = auto()
    NEAR_LIMIT = auto()


class RunCount(Enum):
    """A count of how far a run had come."""

    EPOCH = auto()
    STEP = auto()
    OPTIMIZER_STEP = auto()


@dataclass(frozen=True)
class Tally:
    """A tensor's elements, counted. `lowest` and `highest` are of the finite ones, or None without any."""

    size: int = 0
    nan: int = 0
    inf: int = 0
    minus_inf: int = 0
    negative: int = 0
    lowest: float | None = None
    highest: float | None = None
    first_bad: tuple[int, ...] | None = None

    @property
    def bad(self) -> int:
        return self.nan + self.inf + self.minus_inf

    @property
    def magnitude(self) -> float:
        return max(abs(self.lowest or 0.0), abs(self.highest or 0.0))


@dataclass(frozen=True)
class Owner:
    """The parameter that some optimizer state belongs to."""

    key: str
    """What the optimizer calls it: usually a number."""
    optimizer: str
    """Where the optimizer is in the checkpoint, or "" if it is the only one."""
    candidates: tuple[str, ...] = ()
    is_certain: bool = False
    """True if there is one candidate and it rests on no assumption about order."""


@dataclass(frozen=True)
class Examined:
    """One tensor or number. For optimizer state with an owner, `name` is the state's, such as "exp_avg"."""

    name: str
    part: Part
    dtype: str
    limit: float
    """The largest finite value of the dtype."""
    tally: Tally
    flaw: Flaw | None = None
    is_deliberate: bool = False
    """True for an infinity or an extreme value that is taken for a mask or a starting value."""
    owner: Owner | None = None
    aliases: tuple[str, ...] = ()
    """The other names of a tied weight."""


@dataclass(frozen=True)
class Checkpoint:
    path: str
    progress: dict[RunCount, int]
    tensors: tuple[Examined, ...]
    numbers: tuple[Examined, ...]
    """The plain Python numbers that are not finite."""
    unread: tuple[str, ...]
    """The tensors that were saved without values."""
    layers: dict[str, Examined]
    """For each layer, the weight with its largest finite magnitude."""
    loss_scale: float | None

    @property
    def flawed(self) -> list[Examined]:
        return [item for item in (*self.tensors, *self.numbers) if item.flaw]

    @property
    def worst(self) -> Flaw | None:
        found = {item.flaw for item in self.flawed}
        return next((flaw for flaw in Flaw if flaw in found), None)

    def count(self, part: Part) -> int:
        return sum(tensor.part is part for tensor in self.tensors)


@dataclass(frozen=True)
class GrownLayer:
    name: str
    magnitudes: tuple[float | None, ...]
    """One for each checkpoint, or None where it has no finite value of this layer."""
    first: float
    peak: float
    peak_tensor: str


@dataclass(frozen=True)
class Timeline:
    """Several checkpoints, compared."""

    checkpoints: tuple[Checkpoint, ...]
    """Those of one model, earliest first."""
    unrelated: tuple[Checkpoint, ...]
    """Those that hold other tensors, and so cannot stand in for them."""
    ordered_by: tuple[RunCount, ...]
    """Empty if only their names gave the order."""
    grown: tuple[GrownLayer, ...]
    """The layer that grew most comes first."""
    last_fit: Checkpoint | None
    before_growth: Checkpoint | None
    """An earlier fit checkpoint, if a layer has already grown a great deal in `last_fit`."""
