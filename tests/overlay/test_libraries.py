"""Libraries that open files in native code write to the overlay, and read back from it."""

import pytest
from overlaid_runs import assert_same_as_for_real


def test_numpy(project):
    source = """
        import numpy as np
        x = np.arange(4.0)
        os.mkdir("out")
        np.save("out/x", x), np.savez_compressed("out/x", x=x), np.savetxt("notes.txt", x)
        np.savetxt("out/x.gz", x), x.tofile("last.pt")
        print(np.load("out/x.npy"), np.load("out/x.npz")["x"], np.loadtxt("notes.txt"))
        print(np.fromfile("last.pt"))
        np.memmap("runs/best.pt", mode="r+")[:3] = 65
        np.load("out/x.npy", mmap_mode="r+")[0] = 7
        print(open("runs/best.pt").read(), np.load("out/x.npy", mmap_mode="r"), np.loadtxt("out/x.gz"))
    """
    assert_same_as_for_real(project, source)


def test_torch_and_safetensors(project):
    import safetensors.torch
    import torch

    torch.save(torch.zeros(2), project / "old.pt")
    safetensors.torch.save_file({"x": torch.zeros(2)}, project / "old.safetensors")
    source = """
        import mmap, torch
        from safetensors import safe_open
        from safetensors.numpy import save_file as save_arrays
        from safetensors.torch import load_file, save_file
        x = torch.ones(2)
        os.mkdir("out")
        for name in "last.pt", Path("out/new.pt"), "link.pt", "caf\\xe9.pt":
            torch.save(x, name)
            print(torch.load(name), torch.load(name, mmap=True))
        with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
            torch.load("old.pt", mmap=True).add_(5)
        print(torch.load("old.pt"))
        torch.from_file("notes.txt", shared=True, size=2, dtype=torch.uint8).fill_(65)
        print(open("notes.txt").read())
        try:
            torch.save(x, "absent/x.pt")
        except RuntimeError:
            print("no such folder")

        def double(x):
            return 2 * x
        torch.jit.save(torch.jit.script(torch.nn.ReLU()), "runs/best.pt")
        torch.jit.trace(double, x).save("out/function.pt")
        torch.jit.script(torch.nn.ReLU())._save_for_lite_interpreter("runs/old/a.pt")
        print(torch.jit.load("runs/best.pt")(x), torch.jit.load(Path("out/function.pt"))(x))
        torch.export.save(torch.export.export(torch.nn.ReLU(), (x,)), "out/model.pt2")
        print(torch.export.load("out/model.pt2").module()(x))
        with torch.profiler.profile() as profile:
            x + x
        profile.export_chrome_trace("out/trace.json")

        os.rename("old.safetensors", "older.safetensors")
        print(os.path.exists("old.safetensors"))
        save_file({"x": x}, filename="old.safetensors")
        save_arrays({"x": x.numpy()}, Path("out/x.safetensors"))
        print(load_file("older.safetensors"), load_file("old.safetensors"))
        with safe_open(filename="out/x.safetensors", framework="pt") as file:
            print(file.get_tensor("x"), isinstance(file, safe_open))
        os.remove("older.safetensors")
        print(sorted(os.listdir("out")))
        try:
            load_file("older.safetensors")
        except FileNotFoundError:
            print("removed")
    """
    assert_same_as_for_real(project, source)


def test_a_trainer_saves_rotates_and_resumes(project):
    pytest.importorskip("transformers")
    source = """
        import contextlib, tokenizers, torch, transformers
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")
        config = transformers.GPT2Config(vocab_size=2, n_positions=4, n_embd=4, n_layer=1, n_head=1)
        data = [{"input_ids": [0, 1], "labels": [0, 1]}] * 8
        for steps, resume in (3, None), (5, True):
            torch.manual_seed(0)
            arguments = transformers.TrainingArguments(
                "runs", max_steps=steps, save_steps=1, save_total_limit=2, report_to="tensorboard"
            )
            model = transformers.GPT2LMHeadModel(config)
            trainer = transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer)
            with contextlib.redirect_stdout(io.StringIO()):
                trainer.train(resume)
        print(sorted(glob.glob("runs/checkpoint-*/*")), len(glob.glob("runs/**/events.*", recursive=True)))
        print(transformers.GPT2LMHeadModel.from_pretrained("runs/checkpoint-5").lm_head.weight.tolist())
        print(transformers.AutoTokenizer.from_pretrained("runs/checkpoint-5").convert_tokens_to_ids("b"))
    """
    assert_same_as_for_real(project, source)


def test_arrow_maps_a_file_that_python_wrote(project):
    pytest.importorskip("pyarrow")
    source = """
        import pyarrow
        Path("cache.arrow").write_text("cached")
        pyarrow.memory_map("last.pt", "r+").write(b"new")
        print(pyarrow.memory_map("cache.arrow").read(), pyarrow.memory_map("last.pt").read())
    """
    assert_same_as_for_real(project, source)
