"""Pretrained models at their real size. Run these with `pytest -m download`."""

import pytest
import torch
from torch.utils.data import DataLoader, Dataset
from watched_runs import line_of

import whynan
from whynan.integrations.attaching import Attachment
from whynan.session.options import Options
from whynan.session.session import Session

pytestmark = [
    pytest.mark.download,
    pytest.mark.usefixtures("left_as_it_was"),
    pytest.mark.filterwarnings("ignore"),
]
either = pytest.mark.parametrize(
    "session",
    [whynan.trace, lambda: Attachment(Session(Options()), others_train=lambda: False)],
    ids=["trace", "watch"],
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def t5(name):
    transformers = pytest.importorskip("transformers")
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        ["translate English to German: The house is wonderful.", "summarize: " + "The storm closed it. " * 4],
        text_target=["Das Haus ist wunderbar.", "Closed."],
        padding=True,
        return_tensors="pt",
    )
    return transformers.T5ForConditionalGeneration.from_pretrained(name).half(), batch


def test_t5_in_float16_is_left_alone_where_it_clamps_its_own_overflows():
    model, batch = t5("google/flan-t5-base")
    overflowed = []
    for block in model.encoder.block:
        block.layer[-1].register_forward_hook(lambda _, args, output: overflowed.append(output.isinf().any()))
    with torch.no_grad():
        plain = model(**batch).logits
        with whynan.trace() as trace:
            traced = model(**batch).logits
            whynan.check(traced)
    assert any(overflowed)
    assert torch.equal(traced, plain)
    assert trace.findings == []


def test_t5_in_float16_fails_in_adam_whose_epsilon_rounds_to_zero():
    model, batch = t5("google-t5/t5-small")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    with pytest.raises(whynan.NonFiniteError) as raised, whynan.trace():
        model(**batch).loss.backward()
        optimizer.step()
    finding = raised.value.finding
    assert (finding.cause, finding.phase) == ("divide-by-zero", "optimizer")
    assert line_of(finding.origin) == "optimizer.step()"
    assert "1e-08 is 0 in float16" in str(finding)


@either
def test_distilgpt2_with_one_answer_that_truncation_cut_off(session, tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def encode(question, answer):
        prompt, reply = tokenizer([question, answer]).input_ids
        return {"input_ids": (prompt + reply)[:24], "labels": ([-100] * len(prompt) + reply)[:24]}

    questions = [f"What is {number} plus 1?" for number in range(6)]
    questions[4] = "Please tell me, " * 8 + questions[4]
    rows = [encode(question, f" It is {number + 1}.") for number, question in enumerate(questions)]
    args = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=1, save_strategy="no", report_to=[], use_cpu=True
    )
    with pytest.raises(whynan.NonFiniteError) as raised, session():
        transformers.Trainer(model, args, train_dataset=rows).train()
    finding = raised.value.finding
    assert finding.cause == "empty-reduction"
    assert "/ num_items_in_batch" in line_of(finding.origin.library)
    assert session is whynan.trace or "The batch was made of dataset index 4." in finding.notes
    assert all(weight.isfinite().all() for weight in model.parameters())


class Scans(Dataset):
    """Image 17 is blank."""

    def __init__(self):
        self.images = torch.randint(256, (24, 3, 224, 224), dtype=torch.uint8)
        self.images[17] = 0

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index].float()
        return image / image.max(), index % 2


@either
def test_resnet18_with_one_corrupt_image(session):
    model = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
    with pytest.raises(whynan.NonFiniteError) as raised, session():
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        for images, labels in DataLoader(Scans(), 4, shuffle=True, num_workers=1):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    finding = raised.value.finding
    assert line_of(finding.origin) == "return image / image.max(), index % 2"
    assert (finding.cause, finding.phase, finding.samples.indices) == ("divide-by-zero", "data", ("17",))
    assert finding.symptom.text.count("the buffer") == 1
