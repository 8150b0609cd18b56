"""A finding inside a library names the user's line, the module's path and the library's own line."""

from pathlib import PurePath

import pytest
import torch
from torch import nn
from watched_runs import line_of

import whynan
from whynan.session.options import Options
from whynan.session.session import Session
from whynan.session.traces import Trace

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = {"vocab_size": 20, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 16}
PATH = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 4]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def finding_of(work, whole_program=False):
    with (
        pytest.raises(whynan.NonFiniteError) as raised,
        Trace(Session(Options(whole_program=whole_program))),
    ):
        work()
    return raised.value.finding


def assert_located(finding, cause, own_line, module, library_file, library_line):
    origin = finding.origin
    assert (finding.cause, origin.file, origin.module) == (cause, __file__, module)
    assert own_line in line_of(origin)
    assert PurePath(origin.library.file).match(library_file)
    assert library_line in line_of(origin.library)
    assert f"{PurePath(origin.library.file).name}:{origin.library.line}" in str(finding)


def llama(**options):
    transformers = pytest.importorskip("transformers")
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **SMALL, **options))


def test_an_overflow_in_transformers():
    model, ids = llama().half(), torch.randint(20, (2, 5))
    mlp = model.model.layers[1].mlp
    for layer in (mlp.up_proj, mlp.gate_proj):
        nn.init.normal_(layer.weight, std=300)
    finding = finding_of(lambda: model(ids, labels=ids).loss.backward())
    assert_located(finding, "overflow", "model(ids", "model.layers.1.mlp", "modeling_llama.py", "up_proj(x)")


def test_a_checkpointed_layer_of_transformers():
    model, ids = llama(rms_norm_eps=0.0, pad_token_id=0), torch.tensor([[3, 4, 0]])
    model.gradient_checkpointing_enable()
    finding = finding_of(lambda: model(ids, labels=ids).loss.backward())
    module = "model.layers.0.input_layernorm"
    assert_located(finding, "divide-by-zero", "model(ids", module, "modeling_llama.py", "rsqrt")


def test_a_loss_that_is_summed_and_then_divided_by_no_targets():
    model, ids = llama(), torch.randint(20, (2, 5))
    batch = {"labels": torch.full_like(ids, -100), "num_items_in_batch": torch.tensor(0)}
    finding = finding_of(lambda: model(ids, **batch).loss.backward())
    assert_located(finding, "empty-reduction", "model(ids", "", "loss_utils.py", "/ num_items_in_batch")
    assert "10 targets equal ignore_index (-100)" in finding.explanation


def test_targets_that_are_there_are_not_blamed_for_a_count_of_zero():
    model, ids = llama(), torch.randint(20, (2, 5))
    finding = finding_of(lambda: model(ids, labels=ids, num_items_in_batch=0).loss.backward())
    assert finding.cause == "divide-by-zero"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["mapped", "cast in a thread"])
def test_a_bad_checkpoint_comes_in_where_it_is_loaded(dtype, tmp_path):
    saved = llama()
    saved.model.layers[1].mlp.up_proj.weight.data[2, 3] = torch.nan
    saved.save_pretrained(tmp_path)

    def work():
        model = type(saved).from_pretrained(tmp_path, dtype=dtype)
        model(torch.randint(20, (2, 5))).logits.sum().backward()

    finding = finding_of(work, whole_program=True)
    assert (finding.cause, finding.elements.index) == ("bad-input", (2, 3))
    assert "from_pretrained" in line_of(finding.origin)


def test_an_overflow_in_timm():
    model = pytest.importorskip("timm").create_model("vit_tiny_patch16_224", img_size=32, depth=2).half()
    attention, images = model.blocks[1].attn, torch.randn(2, 3, 32, 32).half()
    attention.fused_attn = False
    nn.init.normal_(attention.qkv.weight, std=40)
    finding = finding_of(lambda: model(images).sum().backward())
    assert_located(finding, "overflow", "model(images)", "blocks.1.attn", "timm/*/*.py", "q @ k")


class Graph(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x, *extras):
        return self.layers[1](self.layers[0](x, PATH), PATH, *extras)


def test_a_negative_degree_in_pytorch_geometric():
    convolution = pytest.importorskip("torch_geometric.nn").GCNConv
    model, weights = Graph(convolution(4, 4), convolution(4, 4)), torch.tensor([1.0, -3.0, 1.0, 1.0])
    finding = finding_of(lambda: model(torch.randn(5, 4), weights).sum().backward())
    assert_located(finding, "domain", "self.layers[1](", "layers.1", "gcn_conv.py", "pow_(-0.5)")


def test_code_that_pytorch_geometric_generates_is_not_taken_for_the_users(tmp_path, monkeypatch):
    pytest.importorskip("torch_geometric")
    (tmp_path / "own_layers.py").write_text(
        "from torch_geometric.nn import MessagePassing\n"
        "class Sum(MessagePassing):\n"
        "    def forward(self, x, edge_index):\n"
        "        return self.propagate(edge_index, x=x)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    layer = __import__("own_layers").Sum()
    assert (
        layer.propagate.__code__.co_filename.endswith(".py") and "own_layers_" in layer.propagate.__module__
    )
    x, star = torch.full((3, 1), 6e4, dtype=torch.half), torch.tensor([[1, 2], [0, 0]])
    finding = finding_of(lambda: whynan.check(layer(x, star)))
    assert (finding.cause, line_of(finding.origin)) == ("overflow", "return self.propagate(edge_index, x=x)")


class Transport(nn.Module):
    def forward(self, source, x, y):
        ot = pytest.importorskip("ot")
        return ot.sinkhorn2(source, torch.full((4,), 0.25), ot.dist(x, y), 1.0, numItermax=20)


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.points, self.cost = nn.Parameter(torch.randn(3, 2)), Transport()

    def forward(self, source):
        return self.cost(source, self.points, torch.randn(4, 2))


def test_a_point_with_no_mass_in_pot():
    pytest.importorskip("ot")
    model = Matcher()
    finding = finding_of(lambda: model(torch.tensor([0.0, 0.5, 0.5])).backward())
    assert_located(finding, "divide-by-zero", "ot.sinkhorn2", "cost", "_sinkhorn.py", "1 / a")


def test_the_infinities_that_libraries_use_on_purpose_raise_no_alarm():
    geometric, model = pytest.importorskip("torch_geometric.nn"), llama()
    graph = Graph(geometric.GCNConv(4, 4, add_self_loops=False), geometric.GATConv(4, 4))
    with whynan.trace() as trace:
        graph(torch.randn(5, 4)).sum().backward()
        model.generate(torch.tensor([[3, 4]]), do_sample=True, top_k=3, num_beams=2, max_new_tokens=3)
    assert trace.findings == []


class Root(nn.Module):
    forward = staticmethod(torch.sqrt)  # so that no line of the user's runs inside the layer


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_that_a_checkpoint_runs_again_keeps_its_line_and_path(reentrant):
    model, ids = llama(), torch.randint(20, (2, 5))
    mlp = model.model.layers[1].mlp
    nn.init.normal_(mlp.gate_proj.weight, std=100)
    mlp.act_fn = nn.Sequential(nn.Softplus(), Root())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    finding = finding_of(lambda: model(ids, labels=ids).loss.backward())
    assert (finding.origin.module, "model(ids" in line_of(finding.origin)) == (
        "model.layers.1.mlp.act_fn.1",
        True,
    )


def test_a_path_starts_at_the_outermost_module_whose_method_is_running():
    class Task(nn.Module):
        def training_step(self):
            return self.matcher.loss()

    class WithLoss(Matcher):
        def loss(self):
            return self.cost(torch.tensor([0.0, 0.5, 0.5]), self.points, torch.randn(4, 2))

    (task := Task()).matcher = WithLoss()
    assert finding_of(lambda: task.training_step().backward()).origin.module == "matcher.cost"


def test_a_bad_tensor_in_a_batch_of_graphs_is_named_as_the_user_reaches_it():
    geometric = pytest.importorskip("torch_geometric")
    graphs = [geometric.data.Data(x=torch.full((5, 4), value), edge_index=PATH) for value in (1.0, torch.nan)]
    model = geometric.nn.GCNConv(4, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(whynan.NonFiniteError, match=r"batch\['x'\] already held NaN"):
        for batch in whynan.watch(geometric.loader.DataLoader(graphs), model, optimizer):
            model(batch.x, batch.edge_index).sum().backward()
            optimizer.step()
