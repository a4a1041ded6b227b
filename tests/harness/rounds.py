"""Rounds of dispatch and combine whose every result is compared with the reference, to the bit.

Each rank draws all ranks' inputs from one seed, and works out its own expected results on the CPU.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from epmoe import MoEConfig, reference
from epmoe.config import FP8_GROUP
from epmoe.placement import map_experts

# Most tests use these two, as each new config has to be compiled on a GPU.
SMALL = MoEConfig(num_experts=16, top_k=4, hidden=264, max_tokens=16, dtype=torch.bfloat16)
SMALL_REDUCED = replace(SMALL, combine="reduced")
LARGE = replace(SMALL, hidden=1032, max_tokens=512)  # enough work for every block of a kernel
# The three ways through an exchange, as (config's combine, layout).
MODES = {
    "exact": ("exact", "expert"),
    "reduced": ("reduced", "expert"),
    "rank": ("reduced", "rank"),
}


def in_mode(config, mode):
    combine, layout = MODES[mode]
    return replace(config, combine=combine), layout


def assert_same_bits(name, got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), (
        f"{name} is {got.dtype} {list(got.shape)}, not {expected.dtype} {list(expected.shape)}"
    )
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[got.itemsize]
    got = got.to(expected.device)
    wrong = got.view(integer) != expected.view(integer)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{name} {list(got.shape)}: {int(wrong.sum())} values differ, the first at {at}: "
            f"{got[at].double().item()} should be {expected[at].double().item()}"
        )


def poison(tensor):
    """All ones: NaN in every float dtype."""
    if tensor is not None and tensor.numel():
        tensor.view(torch.uint8).fill_(255)
    return tensor


def poison_window(rank, exchange):
    rank.synchronize()
    rank.barrier()
    for name in ("rows", "returns", "scales", "weights"):
        poison(exchange._backend.regions[name])
    # Plausible values, which would pass for pairs.
    for name, region in exchange._backend.regions.items():
        if name in ("ids", "counts", "starts", "positions", "sorted"):
            region.fill_(1)
    rank.synchronize()
    rank.barrier()


@dataclass
class Batch:
    x: Tensor
    ids: Tensor
    weights: Tensor
    active: Tensor | None = None

    def to(self, device):
        return Batch(*(None if t is None else t.to(device) for t in vars(self).values()))


def draw_batches(config, tokens, seed=0, *, skew=0.0, masked=0.0, active=None):
    """A batch for each count in `tokens`. Expert e is chosen in proportion to (e + 1) ** -skew.

    `masked` is the share of ids that are -1; `active` is None, "token" or "pair".
    """
    random = torch.Generator().manual_seed(seed)
    popularity = torch.arange(1.0, config.num_experts + 1) ** -skew
    batches = []
    for count in tokens:
        pairs = (count, config.top_k)
        x = torch.randn(count, config.hidden, generator=random).to(config.dtype)
        waits = torch.empty(count, config.num_experts).exponential_(generator=random) / popularity
        ids = waits.topk(config.top_k, largest=False).indices.int()
        ids[torch.rand(pairs, generator=random) < masked] = -1
        batch = Batch(x, ids, torch.rand(pairs, generator=random))
        if active:
            batch.active = (
                torch.rand(pairs[: 1 if active == "token" else 2], generator=random) < 0.6
            )
            batch.active[1::5] = False
        batches.append(batch)
    return batches


def uneven(config, world, seed=0):
    """Token counts from 0 to max_tokens that differ between ranks and between seeds."""
    top = config.max_tokens
    choices = (top, top // 3, 0, top - 1, 1)
    return [choices[(rank + seed) % len(choices)] for rank in range(world)]


def apply_experts(config, rows, scales, experts):
    """Stand-in experts: each multiplies by a factor of its own, the same on any device."""
    values = rows.float()
    if scales is not None:
        width = FP8_GROUP if config.quantize == "fp8" else config.hidden
        values = values * scales.repeat_interleave(width, -1)[..., : config.hidden]
    return (values * (1 + experts[..., None].float() / 64)).to(config.dtype)


class Round:
    """One rank's part in a round. Only `verify` waits for the device."""

    def __init__(self, rank, config, batches, layout="expert", *, prequantized=False):
        self.rank, self.config, self.batches, self.layout = rank, config, batches, layout
        self.mine = batches[rank.index].to(rank.device)
        self.payloads = [
            reference.quantize(batch.x, config.quantize) if config.quantize else (batch.x, None)
            for batch in batches
        ]
        self.options = {"active": self.mine.active, "layout": layout}
        if prequantized:
            rows, scales = self.payloads[rank.index]
            self.mine.x, self.options["scales"] = rows.to(rank.device), scales.to(rank.device)
        self.local_experts = map_experts(config, rank.size).experts_of_rank[rank.index]
        self._expert_ids = torch.tensor([*self.local_experts, 0], device=rank.device)
        shape = (len(self.mine.x), config.hidden)
        self.out = poison(torch.empty(shape, dtype=config.dtype, device=rank.device))
        self.seen = {}

    @classmethod
    def draw(cls, rank, config, seed=0, layout="expert", tokens=None, **options):
        tokens = uneven(config, rank.size, seed) if tokens is None else tokens
        return cls(rank, config, draw_batches(config, tokens, seed, **options), layout)

    def dispatch(self, exchange):
        return exchange.dispatch(self.mine.x, self.mine.ids, self.mine.weights, **self.options)

    def start_dispatch(self, exchange):
        mine = self.mine
        return exchange.start_dispatch(mine.x, mine.ids, mine.weights, **self.options)

    def experts(self, got):
        """Keeps a copy of the dispatch's results, and returns y, with NaN in its unused rows."""
        if self.layout == "rank":
            self._keep(got, "x", "ids", "weights", "scales")
            total = torch.zeros_like(got.y, dtype=torch.float32)
            for ids, weights in zip(got.ids.t(), got.weights.t(), strict=True):
                rows = apply_experts(self.config, got.x, got.scales, ids).float()
                total = torch.where(ids[:, None] >= 0, total + rows * weights[:, None], total)
            unused = (got.ids < 0).all(1, keepdim=True)
            return total.masked_fill(unused, torch.nan).to(self.config.dtype)
        self._keep(got, "expand_x", "assist_info", "expert_token_nums", "recv_count", "scales")
        assert len(got.expand_x) == len(got.assist_info)
        rows = torch.arange(len(got.expand_x), device=self.rank.device)
        local = (rows[:, None] >= got.expert_token_nums.cumsum(0)).sum(1)
        y = apply_experts(self.config, got.expand_x, got.scales, self._expert_ids[local])
        poison(got.expand_x)  # the next round starts from NaN
        return y.masked_fill((rows >= got.recv_count)[:, None], torch.nan)

    def experts_in_place(self, got):
        """As `experts`, but writes over expand_x and touches valid rows only, so it waits."""
        self._keep(got, "assist_info", "expert_token_nums", "recv_count")
        rows = got.expand_x[: int(got.recv_count)]
        self.seen["expand_x"] = rows.clone()
        experts = self._expert_ids[:-1].repeat_interleave(got.expert_token_nums)
        rows.copy_(apply_experts(self.config, rows, None, experts))

    def _keep(self, got, *names):
        fields = {name: getattr(got, name) for name in names}
        self.seen = {name: value.clone() for name, value in fields.items() if value is not None}

    def combine(self, exchange, got):
        assert exchange.combine(self.experts(got), got, out=self.out) is self.out

    def queue(self, exchange):
        self.combine(exchange, self.dispatch(exchange))
        return self

    def play(self, exchange):
        self.queue(exchange)
        exchange.check()
        self.verify()
        return self

    def verify(self):
        self.verify_dispatch()
        assert_same_bits("combine's result", self.out, self.expected_out())

    def verify_dispatch(self):
        seen = {name: value.cpu() for name, value in self.seen.items()}
        assert ("scales" in seen) == bool(self.config.quantize)
        (self._verify_rank_layout if self.layout == "rank" else self._verify_expert_layout)(seen)

    def _verify_expert_layout(self, seen):
        config, size = self.config, self.rank.size
        ids, active = [b.ids for b in self.batches], [b.active for b in self.batches]
        xs = [rows.view(torch.uint8) for rows, _ in self.payloads]
        rows, info, counts, total = reference.dispatch(config, self.rank.index, xs, ids, active)
        capacity = config.max_tokens * size * min(config.top_k, len(self.local_experts))
        assert seen["assist_info"].shape == (capacity, 3)
        assert_same_bits("expert_token_nums", seen["expert_token_nums"], counts)
        assert_same_bits("recv_count", seen["recv_count"], total)
        assert_same_bits("assist_info", seen["assist_info"][: len(info)], info)
        rows = rows.view(self.payloads[0][0].dtype)
        assert_same_bits("expand_x", seen["expand_x"][: len(rows)], rows)
        if config.quantize:
            all_scales = [scales for _, scales in self.payloads]
            scales = reference.dispatch(config, self.rank.index, all_scales, ids, active)[0]
            assert_same_bits("scales", seen["scales"][: len(scales)], scales)

    def _verify_rank_layout(self, seen):
        slots = {
            n: v.unflatten(0, (self.rank.size, self.config.max_tokens)) for n, v in seen.items()
        }
        for source, batch in enumerate(self.batches):
            experts, ranks = self.destinations(source)
            here, count = ranks == self.rank.index, len(experts)
            ids = torch.full((self.config.max_tokens, experts.shape[1]), -1, dtype=torch.int32)
            ids[:count] = torch.where(here, experts, -1)
            assert_same_bits(f"ids from rank {source}", slots["ids"][source], ids)
            weights = torch.cat([batch.weights, torch.ones(count, ids.shape[1])], 1)
            weights = torch.where(here, weights[:, : ids.shape[1]], 0.0)
            used = here.any(1).nonzero()[:, 0]
            expected = {"weights": weights, "x": self.payloads[source][0]}
            if self.config.quantize:
                expected["scales"] = self.payloads[source][1]
            for name, value in expected.items():
                assert_same_bits(
                    f"{name} from rank {source}", slots[name][source][used], value[used]
                )

    def destinations(self, source):
        batch = self.batches[source]
        return reference.destinations(self.config, self.rank.size, source, batch.ids, batch.active)

    def expected_out(self, shared=None):
        experts, ranks = self.destinations(self.rank.index)
        rows, scales = (t if t is None else t[:, None] for t in self.payloads[self.rank.index])
        outputs = apply_experts(self.config, rows, scales, experts)
        config = replace(self.config, combine="reduced") if self.layout == "rank" else self.config
        weights = self.batches[self.rank.index].weights
        return reference.combine(config, outputs, weights, ranks, shared)


def play_rounds(rank, config, layout="expert", rounds=3, **options):
    """A new exchange and a few checked rounds: a full batch, then uneven ones."""
    with rank.exchange(config) as exchange:
        assert exchange.transport == rank.transport
        poison_window(rank, exchange)
        for seed in range(rounds):
            tokens = None if seed else [config.max_tokens] * rank.size
            played = Round.draw(rank, config, seed, layout, tokens, **options).play(exchange)
        assert tuple(exchange.local_experts) == played.local_experts
