"""The tables of docs/families.md, and `experts_implementation="epmoe"` on every family.

`python tests/layer/test_families_table.py`, with `tests` on the path, rewrites the tables.
"""

import copy
import functools
import json
import re
from pathlib import Path

import pytest
import torch
import transformers

import epmoe
import epmoe.integrations.transformers
from epmoe.integrations.transformers import experts as local_experts
from epmoe.layer.checkpoint.families import FAMILIES, LIMITS, REFUSED, Choice
from layer import tiny_models as tiny
from layer.test_checkpoint_faults import assert_near
from layer.test_families import SERVED, UNSERVED, X, installed
from layer.tiny_models import H, K

DOC = Path(__file__).parents[2] / "docs" / "families.md"
VERSION = ".".join(transformers.__version__.split(".")[:2])


def interfaces(model):
    return [module for module in model.modules() if hasattr(module, "is_concatenated")]


@functools.cache
def experts_outcome(family):
    """Whether `experts_implementation="epmoe"` runs, or raises. It may do nothing else."""
    model = tiny.random_model(family)
    try:
        with torch.device("meta"):
            built = tiny.build(family, copy.deepcopy(model.config), "epmoe")
    except epmoe.ConfigError as error:
        assert "bypasses" in str(error) and not interfaces(model)
        with pytest.raises(epmoe.ConfigError, match="bypasses"):
            model.set_experts_implementation("epmoe")
        return "raises"

    experts = interfaces(model)[-1]
    hidden = experts.down_proj.shape[2 if experts.is_transposed else 1]
    weights, ids = X[:, : len(experts.down_proj)].sigmoid().topk(K)
    inputs = X.repeat(1, -(-hidden // H))[:, :hidden].contiguous(), ids, weights
    with torch.no_grad():
        expected = experts(*inputs)
        model.set_experts_implementation("epmoe")
        try:
            for each in (built, model):
                assert {m.config._experts_implementation for m in interfaces(each)} == {"epmoe"}
            assert_near(experts(*inputs), expected)
        except epmoe.ConfigError as error:
            assert type(experts).__name__ in str(error)
            return "raises"
        finally:
            model.set_experts_implementation("eager")
    assert experts in local_experts._of_module
    return "runs"


def cells(family):
    """A row of the docs, less its last cell."""
    if family in UNSERVED:
        return [f"`{family}`", REFUSED[UNSERVED[family]]]
    properties = FAMILIES[SERVED[family]]

    def shown(value):
        return f"`{value}`" if isinstance(value, str) else str(value)

    def spelled(key):
        return shown(properties.spellings.get(key, key))

    scoring = properties.scoring
    scoring = shown(scoring.key) if isinstance(scoring, Choice) else scoring
    gate = properties.activation
    gates = gate.options.values() if isinstance(gate, Choice) else [gate]
    parameters = [v for gate in gates for v in gate.parameters.values() if isinstance(v, str)]
    parameters += LIMITS * properties.late_limits
    routing = [
        scoring,
        "bias" * bool(properties.selection_bias),
        "groups" * bool(properties.groups),
        "hash" * bool(properties.hash_table),
    ]
    shared = spelled(properties.shared_experts) + ", gated" * bool(properties.shared_gate)
    limits = [
        f"{spelled(key)} {' or '.join(map(json.dumps, values))}"
        for key, values in properties.only.items()
        if not re.search("^scor|router_activation|topk_method|route_norm|^norm_", key)
    ]
    lists = filter(None, routing), [shared], map(spelled, parameters), limits
    return [f"`{family}`", *map(", ".join, lists)]


def documented():
    rows = re.findall(r"^\| (`\w+` \|.*) \|$", DOC.read_text(), re.MULTILINE)
    return {row.split("`")[1]: [cell.strip() for cell in row.split("|")] for row in rows}


@pytest.mark.parametrize("family", installed(SERVED | UNSERVED))
def test_the_experts_implementation_runs_or_raises(family):
    outcome = experts_outcome(family)
    if f"with transformers {VERSION}" in DOC.read_text():  # other releases give it other models
        assert documented()[family][-1] == outcome


def test_the_docs_list_every_family():
    assert {family: row[:-1] for family, row in documented().items()} == {
        family: cells(family) for family in SERVED | UNSERVED
    }
    assert f"{len(SERVED)} families" in DOC.read_text()
    assert len(installed(SERVED)) >= 40


if __name__ == "__main__":
    tables = iter(
        "".join(f"| {' | '.join([*cells(f), experts_outcome(f)])} |\n" for f in sorted(families))
        for families in (SERVED, UNSERVED)
    )
    text = re.sub(r"(?<=--- \|\n)(\| `.*\n)+", lambda _: next(tables), DOC.read_text())
    text = re.sub(r"\d+ families", f"{len(SERVED)} families", text)
    DOC.write_text(re.sub(r"(?<=with transformers )[\d.]+\d", VERSION, text))
