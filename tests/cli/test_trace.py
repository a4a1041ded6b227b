"""`epmoe trace`, and the files that it reads and writes."""

import dataclasses
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from epmoe.cli import main as cli
from epmoe.cli.compose import compose
from epmoe.cli.files import read_prompts
from epmoe.cli.run import RunSettings, make_plan
from epmoe.cli.run.routes import shipped_traces
from epmoe.cli.trace_file import Trace, read_trace
from epmoe.errors import ConfigError

PROMPTS = ["one two three two", "größer 专家 one"]
WORDS = {word: number for number, word in enumerate(["?", "one", "two", "three", "größer", "专家"])}
SMALL = Trace("tiny", 4, [1, 2], torch.tensor([[[0, 1], [2, 3]], [[3, 0], [1, 2]]]), [2])


def save_model(folder, model_type, **options):
    import tokenizers
    import transformers

    sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    sizes |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes, **options)
    )
    for name, tensor in model.state_dict().items():
        if name.endswith(("gate.weight", "router.weight")):
            tensor.normal_()
    model.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(WORDS, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    ("model_type", "options", "layers"),
    [
        ("mixtral", {"num_local_experts": 8}, [0, 1, 2]),
        ("gpt_oss", {"num_local_experts": 8}, [0, 1, 2]),
        (
            "qwen3_moe",
            {"num_experts": 8, "moe_intermediate_size": 8, "mlp_only_layers": [1]},
            [0, 2],
        ),
    ],
)
def test_a_trace_holds_the_models_own_choices(tmp_path, monkeypatch, model_type, options, layers):
    monkeypatch.chdir(tmp_path)
    model = save_model("tiny", model_type, **options)
    Path("prompts.txt").write_text("\n".join(PROMPTS), encoding="utf-8")
    command = ["trace", "checkpoint=tiny", "prompts=prompts.txt", "dtype=float32", "device=cpu"]
    assert cli.main(command) == 0
    trace = read_trace(Path("trace.safetensors"))
    assert (trace.layers, trace.num_experts, trace.prompt_tokens) == (layers, 8, [4, 3])
    for prompt, ids in zip(PROMPTS, trace.ids.split([4, 3], 1), strict=True):
        tokens = torch.tensor([[WORDS[word] for word in prompt.split()]])
        logits = model.model(tokens, output_router_logits=True).router_logits
        assert ids.tolist() == torch.stack(logits).topk(2).indices.tolist()

    replay = ["model=tiny", "workload=trace.safetensors", "trace_layer=2", "tokens=7", "device=cpu"]
    assert make_plan(compose("run", RunSettings, replay)).routes.ids(0).equal(trace.ids[-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give prompts=FILE"),
        ("prompts=absent.txt", "cannot read absent.txt: No such file"),
        ("prompts=blank.txt", "blank.txt holds no text"),
        ("prompts=latin.txt", "latin.txt, line 2: this is not UTF-8"),
        ("prompts=good.txt output=good.txt", "output=good.txt exists"),
        ("prompts=good.txt output=absent/t.safetensors", "absent is not a writable folder"),
        ("prompts=good.txt checkpoint=./empty", "cannot load checkpoint ./empty"),
        ("prompts=good.txt checkpoint=./dense", "./dense has no MoE layer"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    for name, content in {"good": b"one", "blank": b"\r\n \n", "latin": b"a\ncaf\xe9"}.items():
        Path(f"{name}.txt").write_bytes(content)
    if "dense" in arguments:
        save_model("dense", "llama")
        capsys.readouterr()
    assert cli.main(["trace", "device=cpu", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert Path("good.txt").read_text() == "one" and not Path("trace.safetensors").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\r", " \r\n\r\n\t\n"])
def test_prompts_as_people_save_them(tmp_path, encoding, between):
    (path := tmp_path / "p.txt").write_bytes(between.join(["", *PROMPTS, ""]).encode(encoding))
    assert read_prompts(path) == PROMPTS


def with_metadata(path, **changes):
    with safe_open(path, "pt") as file:
        about = file.metadata() | changes
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, about)


def with_fields(path, **changes):
    path.write_bytes(dataclasses.replace(SMALL, **changes).to_bytes())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "cannot read"),
        (lambda path: path.write_bytes(b""), "damaged, or is not a trace"),
        (lambda path: path.write_bytes(path.read_bytes()[:-3]), "damaged, or is not a trace"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\0"), "checksum"),
        (lambda path: save_file({"weight": torch.ones(2)}, path), "is not a trace"),
        (lambda path: with_metadata(path, format="2"), "format 2, but this epmoe reads format 1"),
        (lambda path: with_metadata(path, num_experts="many"), "num_experts must be"),
        (lambda path: with_fields(path, num_experts=3), "ids run from 0 to 3, with 3 experts"),
        (lambda path: with_fields(path, layers=[1]), "do not fit ids"),
        (lambda path: with_fields(path, layers=[1, 1]), "no layer may come twice"),
        (lambda path: with_fields(path, ids=SMALL.ids * 0), "the same expert twice"),
    ],
)
def test_a_damaged_trace_is_named(tmp_path, damage, message):
    with_fields(path := tmp_path / "t.safetensors")
    assert read_trace(path).ids.tolist() == SMALL.ids.tolist()
    damage(path)
    with pytest.raises(ConfigError, match=message) as raised:
        read_trace(path)
    assert str(path) in str(raised.value)


def test_the_shipped_trace_belongs_to_its_prompts():
    trace = read_trace(path := shipped_traces()["granite"])
    assert (trace.num_experts, trace.layers, trace.ids.shape[2]) == (32, list(range(24)), 8)
    assert len(trace.prompt_tokens) == len(read_prompts(path.with_suffix(".txt")))
