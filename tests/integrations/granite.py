"""A real checkpoint on 4 CPU ranks beside one process. `scripts/test-granite.sh` runs this."""

import pytest
import torch
import transformers
from harness import Ranks

from epmoe.integrations.transformers import configure, exchanges

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = (
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the "
    "age of foolishness, it was the epoch of belief, it was the epoch of",
    "Hello",
    "def mean(values):\n    return",
    "Der Rhein entspringt in den Alpen und mündet in die",
)
LAYOUTS = {
    "shared": ({"tp_size": 4, "ep_size": 4, "tp_plan": {}}, [PROMPTS[0]] * 4),
    "own": ({"fsdp_size": 4, "ep_size": 4}, PROMPTS),
}


def load(**options):
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype=torch.float32, **options
    )


def answer(model, prompt):
    """The logits of the prompt and of each new token, and the greedy text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    inputs = tokenizer(prompt, return_tensors="pt")
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    with torch.no_grad():
        logits = model(**inputs).logits[0]
        made = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    return torch.cat([logits, *made.logits]), tokenizer.decode(made.sequences[0])


def answer_on_ranks(rank, layout, prompts):
    configure(max_tokens=8, timeout=300)  # the longest prompt takes several rounds
    parallel = transformers.DistributedConfig(**layout, ep_implementation="epmoe")
    model = load(distributed_config=parallel, experts_implementation="epmoe")
    found = answer(model, prompts[rank.index])
    [exchange] = exchanges(model)
    assert exchange.transport == "host" and exchange.expert_load.sum() > 0
    return found


@pytest.fixture(scope="module")
def expected():
    model = load(experts_implementation="eager")
    return {prompt: answer(model, prompt) for prompt in PROMPTS}


@pytest.mark.parametrize("batches", LAYOUTS)
def test_four_ranks_match_one_process(expected, batches):
    layout, prompts = LAYOUTS[batches]
    ranks = Ranks()  # of its own, so that one model's memory is free before the next is loaded
    try:
        results = ranks.run(answer_on_ranks, layout, prompts, timeout=1200)
    finally:
        ranks.close()
    for (logits, text), prompt in zip(results, prompts, strict=True):
        distance = (logits - expected[prompt][0]).abs().max().item()
        print(f"{batches}: {len(logits) - 6} tokens, logits within {distance:.1e}: {text!r}")
        assert text == expected[prompt][1]
        assert distance <= 1e-4
