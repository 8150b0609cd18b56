"""What each debugger costs a healthy fine-tuning of distilgpt2, which it downloads from Hugging Face.

python benchmarks/language_model.py [--rounds N] [--batch N] [--length N] [--device cuda]
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterable

import devices
import torch
from timing import ratios, timed
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.debug_utils import DebugUnderflowOverflow

import whynan
from whynan.recording.track import EVERY

MODEL = "distilbert/distilgpt2"


class Training:
    """Its own copy of the model, trained on the same batches and dropout masks as every other's."""

    def __init__(self, model: nn.Module, batches: Iterable[Tensor]) -> None:
        self.model = copy.deepcopy(model).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-5)
        self.batches = batches
        self.around: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        self._epochs = 0

    def epoch(self) -> None:
        self._epochs += 1
        torch.manual_seed(self._epochs)
        with self.around():
            for tokens in self.batches:
                self.model(tokens, labels=tokens).loss.backward()
                self.optimizer.step()
                self.optimizer.zero_grad()


def trainings(model: nn.Module, batches: list[Tensor]) -> dict[str, Training]:
    names = "plain", "detect_anomaly", "DebugUnderflowOverflow", "whynan.trace", "whynan.watch"
    made = {name: Training(model, batches) for name in names}
    _, anomaly, hooked, traced, watched = made.values()
    anomaly.around = torch.autograd.detect_anomaly
    DebugUnderflowOverflow(hooked.model)
    traced.around = whynan.trace
    watched.batches = whynan.watch(batches, watched.model, watched.optimizer)
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--steps", type=int, default=EVERY, help="in a round; whynan samples one in %(default)s"
    )
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--device", type=devices.load, default="cpu")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(options.device)
    shape = options.steps, options.batch, options.length
    runs = trainings(model, list(torch.randint(model.config.vocab_size, shape, device=options.device)))
    timers = {name: functools.partial(timed, run.epoch, 1, options.device) for name, run in runs.items()}
    found = ratios(timers, options.rounds)
    expected = runs["plain"].model.state_dict()
    print(f"{MODEL}, {options.batch} x {options.length} tokens a step, AdamW, torch {torch.__version__}")
    print(f"{'':<24}{'time / plain':>12}   weights")
    for name, run in list(runs.items())[1:]:
        same = all(torch.equal(value, expected[key]) for key, value in run.model.state_dict().items())
        print(f"{name:<24}{found[name]:>12.3f}   {'bit-identical' if same else 'DIFFERENT'}")


if __name__ == "__main__":
    main()
