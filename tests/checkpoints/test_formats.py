"""Each way of saving tensors is read, nothing in a file is run, and any other file is refused in one line."""

import argparse
import collections
import enum
import math
import os
import pickle
import random
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

SAVERS = {
    "zip": torch.save,
    "protocol 5": lambda content, path: torch.save(content, path, pickle_protocol=5),
    "legacy": lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
}
PICKLING = ["zip", "protocol 5", "legacy"]


def with_nan(*shape, at, dtype=torch.float32):
    values = torch.ones(shape)
    values[at] = math.nan
    return values.to(dtype)


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize(
    "dtype", ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"]
)
def test_a_nan_is_found_in_any_dtype(inspect, saver, dtype):
    others = {"count": torch.arange(3), "flags": torch.ones(3, dtype=torch.bool), "empty": torch.ones(0, 2)}
    SAVERS[saver](others | {"w": torch.ones(3, 5).to(getattr(torch, dtype))}, "good")
    SAVERS[saver](others | {"w": with_nan(3, 5, at=(1, 4), dtype=getattr(torch, dtype))}, "bad")
    assert inspect("good").status == 0
    result = inspect("bad")
    assert result.status == 3 and f"w 1 NaN in 15 {dtype} values, at [1, 4]" in result.said


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("saver", PICKLING)
def test_other_kinds_of_tensor(inspect, saver):
    bad = with_nan(4, 4, at=(2, 1))
    content = {
        "coo": bad.to_sparse(),
        "csr": bad.to_sparse_csr(),
        "nested": torch.nested.nested_tensor([bad, bad[:1]]),
        "parameter": nn.Parameter(bad.clone()),
        "subclass": bad.clone().as_subclass(Tagged),
        "array": np.asfortranarray(bad.numpy()),
        "transposed": bad.t(),
        "clean_view": bad[:, 2:],
        "quantized": torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
        "absent": torch.ones(3, device="meta"),
    }
    SAVERS[saver](content, "a.pt")
    said = inspect("a.pt").said
    for name in ("coo", "csr"):
        assert f"{name} 1 NaN in 16 float32 values " in said
    for name in ("parameter", "subclass", "array"):
        assert f"{name} 1 NaN in 16 float32 values, at [2, 1]" in said
    assert "transposed 1 NaN in 16 float32 values, at [1, 2]" in said
    assert "nested" in said and "clean_view" not in said and "not examined: absent." in said


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("view", [lambda x: x, torch.t, lambda x: x[:, 1::3]], ids=["whole", "t", "slice"])
def test_a_tensor_of_many_windows_is_counted_exactly(inspect, view):
    values = torch.ones(1500, 1501)
    values[[700, 1499, 900], [1000, 4, 1498]] = torch.tensor([math.nan, math.nan, math.inf])
    torch.save({"w": view(values)}, "a.pt")
    first = (~view(values).isfinite()).nonzero()[0].tolist()
    assert (
        f"2 NaN and 1 inf in {view(values).numel():,} float32 values, first at {first}"
        in inspect("a.pt").said
    )


@pytest.mark.parametrize("saver", ["zip", "legacy"])
def test_a_file_saved_from_a_gpu_is_read(inspect, saver, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    SAVERS[saver]({"w": with_nan(3, at=1)}, "a.pt")
    assert b"cuda:3" in Path("a.pt").read_bytes()
    assert inspect("a.pt").status == 3


def test_a_file_without_checksums_is_read(inspect):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(with_nan(3, at=1), "a.pt")
    assert "tensor 1 NaN in 3" in inspect("a.pt").said


class Kind(enum.Enum):
    SMALL = 1


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize("saver", PICKLING)
def test_tensors_are_found_among_and_inside_other_objects(inspect, saver):
    loop = {}
    loop["self"] = loop
    content = {
        "args": argparse.Namespace(
            lr=0.1, out=Path("out"), kind=Kind.SMALL, dtype=torch.float16, act=torch.relu
        ),
        "iter_num": np.int64(1200),
        "best_val_loss": np.float32("inf"),
        "rng": (np.random.get_state(), random.getstate(), np.random.default_rng(0), torch.get_rng_state()),
        "odd": [loop, {1, 2}, b"bytes", np.array(["a", None]), np.str_("b"), range(3), {(1, Kind.SMALL): 2}],
        "held": types.SimpleNamespace(pair=Pair(0, collections.deque([with_nan(2, at=0)]))),
        "model": collections.defaultdict(list, w=with_nan(2, at=1)),
    }
    SAVERS[saver](content, "a.pt")
    result = inspect("a.pt")
    assert result.status == 3 and "step 1,200" in result.said
    assert "held.pair.1.0 1 NaN" in result.said and "model.w 1 NaN" in result.said


@pytest.mark.parametrize("saver", PICKLING)
def test_nothing_that_a_file_names_is_imported_or_called(inspect, saver, monkeypatch):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("called",)

    Path("users_model.py").write_text("import torch\nclass Net(torch.nn.Sequential): pass\n")
    monkeypatch.syspath_prepend(Path.cwd())
    model = __import__("users_model").Net(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2)))
    model[1][0].running_mean[1] = math.inf
    SAVERS[saver]({"model": model, "extra": MakesAFolder()}, "a.pt")
    del sys.modules["users_model"]
    assert "1.0.running_mean 1 inf in 2" in inspect("a.pt").said
    assert "users_model" not in sys.modules and not Path("called").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_archive_is_read(inspect):
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].bias.data[0] = math.nan
    torch.jit.script(model).save("a.pt")
    assert "bias 1 NaN in 2" in inspect("a.pt").said


def test_names_cannot_steer_the_terminal(inspect):
    torch.save({"\x1b[2J[red]w": with_nan(2, at=0)}, "a.pt")
    assert "\\x1b[2J[red]w" in inspect("a.pt").stdout


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "it is empty"),
        (b"import torch\n", "not a torch or safetensors file"),
        (pickle.dumps({"a": 1}), "not a torch or safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_foreign_file_is_refused(inspect, content, reason):
    Path("a.pt").write_bytes(content)
    assert reason in inspect("a.pt").refusal


def test_other_things_that_are_no_checkpoint(inspect):
    np.savez("a.npz", w=np.ones(2))
    torch.save({"epoch": 1}, "a.pt")
    os.mkdir("folder")
    assert "not one that torch.save wrote" in inspect("a.npz").refusal
    assert "holds no tensors" in inspect("a.pt").refusal
    assert "no checkpoint in this folder" in inspect("folder").refusal
    assert inspect("b.pt").refusal == "whynan: cannot read b.pt: no such file or directory"


def test_a_recompressed_archive_is_refused(inspect):
    torch.save(torch.ones(9), "a.pt")
    with zipfile.ZipFile("a.pt") as old, zipfile.ZipFile("b.pt", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert "compressed" in inspect("b.pt").refusal


def test_changed_data_is_caught_by_its_checksum(inspect):
    torch.save({"w": torch.full((9,), 1.5)}, "a.pt")
    Path("a.pt").write_bytes(Path("a.pt").read_bytes().replace(np.float32(1.5).tobytes(), bytes(4), 1))
    assert "w does not match its checksum" in inspect("a.pt").refusal


@pytest.mark.parametrize("saver", ["zip", "legacy", "safetensors"])
def test_damage_never_gives_a_traceback(inspect, saver):
    SAVERS[saver](nn.BatchNorm1d(3).state_dict(), "whole")
    whole, chance = Path("whole").read_bytes(), random.Random(0)
    for length in range(30, len(whole), len(whole) // 25):
        Path("a.pt").write_bytes(whole[:length])
        assert "cut short" in inspect("a.pt").refusal
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        Path("a.pt").write_bytes(damaged)
        result = inspect("a.pt")
        assert result.status in (0, 3) or result.refusal


def test_a_refusal_does_not_hide_the_other_files(inspect):
    torch.save({"w": torch.ones(2)}, "good.pt")
    torch.save({"w": with_nan(2, at=0)}, "bad.pt")
    assert inspect("good.pt", "absent.pt").status == 2
    result = inspect("good.pt", "absent.pt", "bad.pt")
    assert result.status == 3 and "left out: absent.pt" in result.said
