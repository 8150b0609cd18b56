"""A damaged, foreign, newer or oversized capsule gets one clear line, and nothing but arithmetic is run."""

import contextlib
import copy
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from repair_scripts import findings_of, write_script

from whynan.capsules import allowlist
from whynan.capsules import format as capsules
from whynan.cli import FOUND, MISUSED, main

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
MANIFEST, TENSORS = capsules.MANIFEST, capsules.TENSORS
NAMES = st.sampled_from(["x_1", "softmax_2", "log_3", "float16", "load", "log.default", "meta", "nan"])
SCALARS = st.none() | st.booleans() | st.integers() | st.integers(-3, 3) | st.floats() | st.text() | NAMES
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=5)
SIZES = st.integers(-2, 3) | st.sampled_from([1 << 20, 1 << 40, -(1 << 62)])
ARGUMENTS = st.one_of(
    st.just({"tensor": "x_1"}),
    st.just({}),
    st.builds(dict, integer=SIZES),
    st.builds(dict, flag=st.booleans()),
    st.builds(dict, real=st.floats(allow_nan=False, allow_infinity=False)),
    st.builds(dict, items=st.lists(st.builds(dict, integer=SIZES), max_size=3)),
)


class Sample:
    """A real capsule, replayed with some of its files replaced."""

    def __init__(self, folder):
        script = write_script(folder, "leaf([1.0, 200.0], [1.0, 2.0]).softmax(1).log().sum().backward()")
        self.folder = Path(findings_of(script, capsule=folder)[0].capsule)
        self.files = {name: (self.folder / name).read_bytes() for name in (MANIFEST, TENSORS)}

    def manifest(self):
        return json.loads(self.files[MANIFEST])

    def restore(self, replaced=None):
        for name, content in {**self.files, **(replaced or {})}.items():
            (self.folder / name).unlink(missing_ok=True)
            (self.folder / name).write_bytes(content)

    def replay(self):
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            status = main(["replay", str(self.folder)])
        assert status in (1, MISUSED, FOUND)
        return status, " ".join(errors.getvalue().split())

    def with_file(self, name, content):
        self.restore({name: content})
        return self.replay()

    def with_manifest(self, data):
        return self.with_file(MANIFEST, json.dumps(data).encode())

    def with_ops(self, *ops):
        listed = [{"name": name, "args": args, "kwargs": {}, "outputs": ["y"]} for name, args in ops]
        return self.with_manifest({**self.manifest(), "slice": {"ops": listed}})


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return Sample(tmp_path_factory.mktemp("sample"))


def assert_refused(outcome, reason=""):
    status, message = outcome
    assert status == MISUSED and reason in message, message


def routes(data, route=()):
    children = data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ()
    for key, child in children:
        yield (*route, key)
        yield from routes(child, (*route, key))


def test_the_sample_replays(sample):
    assert sample.with_manifest(sample.manifest())[0] == FOUND


@seeded
@given(name=st.sampled_from([MANIFEST, TENSORS]), fraction=st.floats(0, 0.999))
def test_a_truncated_file_is_refused(sample, name, fraction):
    content = sample.files[name].rstrip(b"\n")
    assert_refused(sample.with_file(name, content[: int(fraction * len(content))]), "cut short")


@seeded
@given(name=st.sampled_from([MANIFEST, TENSORS]), content=st.binary() | JSON.map(json.dumps).map(str.encode))
def test_a_foreign_file_is_refused(sample, name, content):
    assert_refused(sample.with_file(name, content), name)


@seeded
@given(version=st.integers(capsules.VERSION + 1), rest=JSON)
def test_a_newer_capsule_is_refused_whatever_it_holds(sample, version, rest):
    assert_refused(sample.with_manifest({"whynan_capsule": version, "slice": rest}), "upgrade whynan")


@settings(seeded, max_examples=300)
@given(data=st.data(), part=st.sampled_from(["slice", "slice", "finding"]), value=JSON, remove=st.booleans())
def test_a_manifest_with_one_part_replaced_or_removed_never_crashes(sample, data, part, value, remove):
    manifest = holder = sample.manifest()
    *parents, last = data.draw(st.sampled_from(list(routes(manifest[part], (part,)))))
    for key in parents:
        holder = holder[key]
    if remove:
        del holder[last]
    else:
        holder[last] = copy.deepcopy(value)
    assert sample.with_manifest(manifest)[1]


@seeded
@given(name=st.sampled_from([MANIFEST, TENSORS]), damage=st.dictionaries(st.integers(0), st.integers(0, 255)))
def test_damaged_bytes_never_crash(sample, name, damage):
    content = bytearray(sample.files[name])
    for position, byte in damage.items():
        content[position % len(content)] = byte
    assert sample.with_file(name, bytes(content))[1]


@settings(seeded, max_examples=400)
@given(data=st.data(), name=st.sampled_from(sorted(n for n in allowlist.NAMED if hasattr(torch.ops.aten, n))))
def test_an_allowed_op_on_any_arguments_never_crashes(sample, data, name):
    packet = getattr(torch.ops.aten, name)
    overload = data.draw(st.sampled_from(packet.overloads()))
    count = len(getattr(packet, overload)._schema.arguments)
    args = [{"tensor": "x_1"}, *data.draw(st.lists(ARGUMENTS, max_size=count - 1))]
    assert sample.with_ops((f"{name}.{overload}", args))[1]


@pytest.mark.parametrize(
    "name",
    ["from_file.default", "save.default", "_print.default", "log_.default", "log.out", "rand_like.default"],
)
def test_an_op_that_is_not_plain_arithmetic_is_refused(sample, name, tmp_path):
    assert_refused(sample.with_ops((name, [{"tensor": "x_1"}, {"text": str(tmp_path / "made")}])), name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["__class__.default", "os.system", "log.__call__", "log", ""])
def test_a_name_that_is_no_op_is_refused(sample, name):
    assert_refused(sample.with_ops((name, [])), "has no op")


def test_attention_with_dropout_is_refused(sample):
    args = [*[{"tensor": "x_1"}] * 3, {"real": 0.5}]
    assert_refused(sample.with_ops((f"{allowlist.ATTENTION}.default", args)), "random numbers")


def test_a_number_for_a_dtype_is_refused(sample):
    assert_refused(
        sample.with_ops(("view.dtype", [{"tensor": "x_1"}, {"integer": -1}])), "number for a dtype"
    )


def test_parameters_that_do_not_match_the_channels_are_refused(sample):
    args = [{"tensor": "x_1"}, {"tensor": "x_1"}, {"integer": 0}]
    assert_refused(sample.with_ops(("_weight_norm_interface.default", args)), "for each channel")


def test_an_argument_that_is_surplus_or_given_twice_is_refused(sample):
    assert_refused(sample.with_ops(("log.default", [{"tensor": "x_1"}] * 2)), "rejects its arguments")
    manifest = sample.manifest()
    manifest["slice"]["ops"][-1]["kwargs"] = {"self": {"tensor": "x_1"}}
    assert_refused(sample.with_manifest(manifest), "rejects its arguments")


def test_a_constant_can_only_be_a_dtype_or_its_like(sample):
    assert_refused(sample.with_ops(("log.default", [{"constant": "load"}])), "is not a dtype")


def test_the_script_in_a_capsule_is_never_run(sample, tmp_path):
    assert sample.with_file("repro.py", f"open({str(tmp_path / 'ran')!r}, 'w')".encode())[0] == FOUND
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [MANIFEST, TENSORS])
@pytest.mark.parametrize("kind", ["link", "pipe"])
def test_only_plain_files_are_read(sample, name, kind, tmp_path):
    sample.restore()
    moved = (sample.folder / name).rename(tmp_path / name)
    if kind == "link":
        (sample.folder / name).symlink_to(moved)
    else:
        os.mkfifo(sample.folder / name)
    assert_refused(sample.replay(), "not a plain file")


def test_a_manifest_at_the_size_limit_replays_and_one_byte_more_is_refused(sample):
    content = sample.files[MANIFEST].ljust(capsules.MAX_MANIFEST_BYTES)
    assert sample.with_file(MANIFEST, content)[0] == FOUND
    assert_refused(sample.with_file(MANIFEST, content + b" "), "limit of 4 MiB")


def test_oversized_tensors_are_refused_unread(sample):
    sample.restore()
    os.truncate(sample.folder / TENSORS, capsules.MAX_TENSOR_BYTES + 1)
    assert_refused(sample.replay(), "limit of 1024 MiB")


def test_the_number_of_ops_is_limited(sample):
    op = ("exp.default", [{"tensor": "x_1"}])
    assert sample.with_ops(*[op] * capsules.MAX_OPS)[0] == FOUND
    assert_refused(sample.with_ops(*[op] * (capsules.MAX_OPS + 1)), "the limit is 1 to 64")


def test_a_small_capsule_that_would_compute_too_much_is_refused(sample):
    shape = {"items": [{"integer": 1 << 40}, {"integer": 2}]}
    assert_refused(sample.with_ops(("expand.default", [{"tensor": "x_1"}, shape])), "would compute more")


def test_the_order_of_a_derivative_is_limited(sample):
    manifest = sample.manifest()
    manifest["slice"]["derivative"] = {"inputs": ["x_1"], "order": capsules.MAX_ORDER + 1}
    assert_refused(sample.with_manifest(manifest), "order is not 1 to 4")


@pytest.mark.parametrize(("name", "reason"), [("absent", "no such folder"), (".", "it has no capsule.json")])
def test_a_path_that_is_no_capsule_is_refused_before_torch_is_imported(name, reason, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from whynan.cli import main; sys.exit(main())"
    run = subprocess.run(
        [sys.executable, "-c", code, "replay", tmp_path / name], capture_output=True, text=True
    )
    assert_refused((run.returncode, run.stderr), reason)
