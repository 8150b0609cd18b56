"""What Trainer, Lightning and torch.distributed.checkpoint really write."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A Trainer's folder, and the name of each parameter in the optimizer's order."""
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("trainer")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 20}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=3, tie_word_embeddings=True, **sizes)
    )
    arguments = transformers.TrainingArguments(
        folder, max_steps=10, save_steps=3, logging_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    rows = [{"input_ids": torch.arange(5), "labels": torch.arange(5)}] * 8
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    (folder / "checkpoint-9" / "model.safetensors").unlink()
    model.save_pretrained(folder / "checkpoint-9", max_shard_size="3KB")
    names = {parameter: name for name, parameter in model.named_parameters()}
    return folder, [names[p] for group in trainer.optimizer.param_groups for p in group["params"]]


@pytest.fixture
def trainer_names(trained, inspect):
    shutil.copytree(trained[0], "out")
    return trained[1]


def spoil_state(path, number):
    saved = torch.load(path)
    saved["state"][number]["exp_avg_sq"].view(-1)[0] = math.inf
    torch.save(saved, path)


def test_a_trainers_folder(inspect, trainer_names):
    shutil.copy("out/checkpoint-10/model.safetensors", "out")  # where save_model puts it
    result = inspect("out")
    assert result.status == 0 and "fit to resume from is out/checkpoint-10 " in result.said
    assert "without optimizer state: out." in result.said
    spoil_state("out/checkpoint-10/optimizer.pt", 0)
    result = inspect("out")
    assert result.status == 3 and "exp_avg_sq of model.embed_tokens.weight 1 inf" in result.said
    assert "fit to resume from is out/checkpoint-9 " in result.said


@pytest.mark.parametrize("folder", ["out/checkpoint-6", "out/checkpoint-9"], ids=["one file", "shards"])
def test_each_of_a_trainers_parameters_is_among_its_candidates(inspect, trainer_names, folder):
    shutil.copy(f"{folder}/optimizer.pt", "healthy")
    for number, name in enumerate(trainer_names):
        shutil.copy("healthy", f"{folder}/optimizer.pt")
        spoil_state(f"{folder}/optimizer.pt", number)
        said = inspect(folder).said
        assert name in said
        if "proj" in name:
            assert said.count("model.layers.") == said.count(name[: len("model.layers.0")])


def test_a_trainers_unfinished_checkpoint_is_not_offered(inspect, trainer_names):
    os.truncate("out/checkpoint-10/optimizer.pt", 1000)
    next(Path("out/checkpoint-9").glob("model-00002-*")).unlink()
    result = inspect("out")
    assert result.status == 2 and "fit to resume from is out/checkpoint-6" in result.said
    assert "optimizer.pt: it is cut short" in result.stderr and "model-00002-" in result.stderr
    Path("out/checkpoint-9/model.safetensors.index.json").unlink()
    assert "it has only" in inspect("out/checkpoint-9").refusal


def test_an_index_stands_for_its_shards(inspect, trainer_names):
    assert (
        f"{len(trainer_names)} model tensors" in inspect("out/checkpoint-9/model.safetensors.index.json").said
    )


def test_lightnings_checkpoints(inspect):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, bound=math.inf):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
            self.register_buffer("future", torch.full((3, 3), -math.inf).triu(1))

        def training_step(self, batch):
            self.log("loss", loss := self.net(batch).square().mean())
            return loss + self.net[2].weight.sum() * (1e30 if self.current_epoch == 2 else 0)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    callbacks = [
        lightning.pytorch.callbacks.ModelCheckpoint("out", save_top_k=-1),
        lightning.pytorch.callbacks.EarlyStopping("loss", patience=9),
    ]
    trainer = lightning.Trainer(
        max_epochs=3, callbacks=callbacks, accelerator="cpu", logger=False, enable_progress_bar=False
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=4))
    assert inspect("out/epoch=0-step=2.ckpt").status == 0
    result = inspect("out")
    assert result.status == 3 and "exp_avg_sq of net.2.weight all 4 are" in result.said
    assert "fit to resume from is out/epoch=1-step=4.ckpt" in result.said


@pytest.mark.parametrize("has_names", [True, False])
def test_a_distributed_checkpoint(inspect, has_names):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    for step in (9, 10):
        states = (
            get_state_dict(model, optimizer) if has_names else (model.state_dict(), optimizer.state_dict())
        )
        dcp.save({"app": {"model": states[0], "optim": states[1], "step": step}}, checkpoint_id=f"out/{step}")
        optimizer.state[model[1].weight]["exp_avg_sq"][2, 3] = math.nan
    said = inspect("out").said
    assert ("exp_avg_sq of 1.weight" if has_names else "parameter 2, probably 1.weight") in said
    assert "fit to resume from is out/9" in said and "Saved at step 10" in said
    os.truncate("out/9/__0_0.distcp", 2000)
    assert "__0_0.distcp is cut short" in inspect("out/9").refusal
    os.unlink("out/10/.metadata")
    assert "did not finish" in inspect("out/10").refusal


RANK = """
import math, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

rank = int(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
whole = torch.ones(6, 3)
whole[4, 1] = math.nan
state = {"weight": distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)])}
dcp.save(state, checkpoint_id="out")
torch.save(state, f"rank{rank}.pt")
dist.destroy_process_group()
"""


def test_a_tensor_sharded_over_two_ranks(inspect):
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(rank)]) for rank in range(2)]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    assert "weight 1 NaN in 18 float32 values, at [4, 1]" in inspect("out").said
    assert (inspect("rank0.pt").status, inspect("rank1.pt").status) == (0, 3)
