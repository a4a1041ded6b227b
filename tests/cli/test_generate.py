"""`epmoe generate` on a small random checkpoint."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers
from harness.pools import free_port, rank_environment
from integrations.test_transformers import VOCABULARY, needs_registry, random_model, small_config
from safetensors.torch import load_file, save_file

from epmoe.cli.main import main

PROMPT = 'It\'s 1, [2] = ${three} "4"'


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its tokens are the printable ASCII characters."""
    folder = tmp_path_factory.mktemp("checkpoint")
    random_model("mixtral").save_pretrained(folder)
    characters = {chr(32 + token): token for token in range(VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(characters, []))
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    tokenizer.chat_template = "<{{ messages[0].content }}>"
    tokenizer.save_pretrained(folder)
    return folder


def generate(checkpoint, folder, launcher, *keys):
    command = [sys.executable, *launcher, "-m", "epmoe", "generate", f"checkpoint={checkpoint}"]
    command += [f"prompt={PROMPT}", f"output={folder}", "new_tokens=5", "device=cpu", *keys]
    done = subprocess.run(
        command, env=rank_environment(), capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, json.loads((folder / "results.jsonl").read_text())


def continuation(text, **options):
    prompt = torch.tensor([[ord(character) - 32 for character in text]])
    model, mask = random_model("mixtral"), torch.ones_like(prompt)
    torch.manual_seed(7)
    tokens = model.generate(prompt, attention_mask=mask, max_new_tokens=5, **options)
    return "".join(chr(32 + token) for token in tokens[0, len(text) :].tolist())


@needs_registry
def test_ranks_under_torchrun_give_the_text_of_one_process(checkpoint, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    output, result = generate(checkpoint, tmp_path, torchrun, "max_tokens=4")
    assert result["text"] == PROMPT + continuation(PROMPT)
    assert output.count(result["text"]) == 1 and "host transport" in output


def test_one_rank_samples_a_reply(checkpoint, tmp_path):
    keys = "ranks=1", "chat=true", "temperature=0.7", "seed=7"
    output, result = generate(checkpoint, tmp_path, [], *keys)
    assert result["text"] == continuation(f"<{PROMPT}>", do_sample=True, temperature=0.7)
    assert "no exchange" in output


@pytest.mark.parametrize("damage", ["lacks a tensor", "is cut short"])
def test_damaged_weights_are_refused(checkpoint, tmp_path, monkeypatch, damage):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    weights = shutil.copytree(checkpoint, tmp_path / "model") / "model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(weights).items() if "norm" not in name}
    save_file(tensors, weights, {"format": "pt"})
    if damage == "is cut short":
        os.truncate(weights, 1000)
    keys = [f"checkpoint={weights.parent}", "prompt=a", "ranks=1", "device=cpu"]
    assert main(["generate", *keys, f"output={tmp_path}/out"]) == 2
    assert not (tmp_path / "out/results.jsonl").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["prompt="], "give prompt="),
        (["checkpoint=null"], "give checkpoint="),
        (["new_tokens=0"], "new_tokens must be"),
        (["temperature=-1"], "temperature must be"),
        (["checkpoint={folder}/absent"], "absent"),
        (["checkpoint={folder}/dense"], "LlamaForCausalLM has no experts"),
        (["checkpoint={folder}/quantised"], "it is quantised"),
        (["ranks=3"], "3 ranks"),
    ],
)
def test_refusals_come_before_any_rank(checkpoint, tmp_path, capsys, monkeypatch, keys, message):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # device=cpu hides the GPUs
    small_config("llama").save_pretrained(tmp_path / "dense")
    quantised = small_config("mixtral", quantization_config={"quant_method": "fp8"})
    quantised.save_pretrained(tmp_path / "quantised")
    given = [f"checkpoint={checkpoint}", "prompt=a", "ranks=1", *keys]
    chosen = dict(key.format(folder=tmp_path).split("=", 1) for key in given)
    chosen |= {"device": "cpu", "output": tmp_path / "out"}
    assert main(["generate", *(f"{key}={value}" for key, value in chosen.items())]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
