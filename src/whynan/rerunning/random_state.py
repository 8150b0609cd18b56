"""The state in which a run's global generators begin. Each is handled as the program imports its library."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from whynan.torch_internals.import_hook import after_imports


@dataclass
class RandomStart:
    """Either one seed for all generators, or the states in which an earlier run found them."""

    seed: int | None = None
    python: tuple[int, ...] = ()
    numpy: tuple[int, ...] = ()
    """The Mersenne Twister's 624 words and then its position, as Python has them too."""
    torch_seed: str = ""
    """As text, since it may need all of 64 bits."""
    cuda_seed: str = ""

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Fill this in from the program that runs in the block. No generator is changed."""

        def from_python(random: Any) -> None:
            self.python = random.getstate()[1]

        def from_numpy(random: Any) -> None:
            state = random.get_state(legacy=False)["state"]
            self.numpy = (*state["key"].tolist(), state["pos"]) if "key" in state else ()

        def from_torch(torch: Any) -> None:
            self.torch_seed = str(torch.initial_seed())

        with after_imports({"random": from_python, "numpy.random": from_numpy, "torch": from_torch}):
            yield
        # Asking sooner would start CUDA. If the program has changed the seed, it will do so again.
        cuda = sys.modules.get("torch.cuda")
        with contextlib.suppress(RuntimeError):
            self.cuda_seed = str(cuda.initial_seed()) if cuda and cuda.is_initialized() else ""

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """Give the generators this start, for the program that runs in the block."""
        return after_imports(
            {"random": self._to_python, "numpy.random": self._to_numpy, "torch": self._to_torch}
        )

    def _to_python(self, random: Any) -> None:
        if self.seed is not None:
            random.seed(self.seed)
        elif self.python:
            random.setstate((random.Random.VERSION, self.python, None))

    def _to_numpy(self, random: Any) -> None:
        if self.seed is not None:
            random.seed(self.seed)
        elif self.numpy:
            random.set_state(("MT19937", self.numpy[:-1], self.numpy[-1]))

    def _to_torch(self, torch: Any) -> None:
        if self.seed is not None:
            torch.manual_seed(self.seed)
        if self.torch_seed:
            torch.default_generator.manual_seed(int(self.torch_seed))
        if self.cuda_seed:
            torch.cuda.manual_seed_all(int(self.cuda_seed))  # This waits until the program starts CUDA.
