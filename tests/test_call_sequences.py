"""Real ranks make seeded sequences of public calls, legal and not.

Every result equals the reference, and every mistake is a named error after which the mended call
is right. All ranks draw the same steps from one seed. A failure shows the steps that led to it.
"""

import copy
import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from harness.bounds import assert_rows_within_rounding
from harness.decorator import marks_for
from harness.rounds import Round, assert_same_bits, draw_batches, poison
from layer.test_layer import Model, make_config

import epmoe
from epmoe import InputError, MoELayer, PeerError, reference

STEPS = 40
WORLDS = (2, 4, 1, 3)
# A config costs a GPU a compilation, so it gets fewer.
SEEDS = {"host": range(16), "gloo": range(16, 20), "symm_mem": range(3)}


def draw_config(draw, world, on_gpu):
    if on_gpu:
        return make_config(shared_experts=1)
    experts, shared = draw.choice([3, 8, 13]), draw.choice([0, 1, 2])
    shared_ranks = shared if shared < world and draw.random() < 0.4 else 0
    placement = [[] for _ in range(world - shared_ranks)]
    for expert in draw.sample(range(experts), experts):
        for held in draw.sample(placement, min(len(placement), draw.choice([1, 1, 2]))):
            held.append(expert)
    return make_config(
        num_experts=experts,
        top_k=draw.randint(1, 3),
        max_tokens=draw.choice([1, 4, 7]),
        dtype=draw.choice([torch.bfloat16, torch.float16, torch.float32]),
        combine=draw.choice(["exact", "exact", "reduced"]),
        quantize=draw.choice([None, None, "fp8", "int8"]),
        shared_experts=shared,
        shared_ranks=shared_ranks,
        placement=draw.choice([None, placement]),
    )


class Machine:
    """One rank's exchange and layers, and what they should hold.

    `draw` must advance alike on all ranks. `own` is for what a rank may do its own way.
    """

    def __init__(self, rank, seed):
        self.rank, self.draw = rank, random.Random(seed)
        self.own = random.Random(f"{seed}/{rank.index}")
        self.config = draw_config(self.draw, rank.size, rank.device.type == "cuda")
        self.models = [self.new_model(), self.new_model()]
        self.open([model.parts for model in self.models])

    def new_model(self):
        options = self.draw.choice([{}, {"scoring": "sigmoid", "scale": 2.5}])
        gated = not self.config.shared_ranks
        seed = self.draw.getrandbits(20)
        return Model(self.config, self.rank.device, seed=seed, gated=gated, **options)

    def open(self, parts):
        self.exchange = self.rank.exchange(self.config, timeout=np.int16(60))
        self.layers = [
            MoELayer(self.exchange, **of(self.exchange), fused=self.own.choice([None, False]))
            for of in parts
        ]
        self.uncombined, self.stale = None, epmoe.Dispatched()
        self.load = torch.zeros(self.config.num_experts, dtype=torch.int64)

    def batches(self, most):
        draw = self.draw
        counts = [draw.choice([0, most, draw.randint(0, most)]) for _ in range(self.rank.size)]
        options = {"masked": draw.choice([0.0, 0.3]), "skew": draw.choice([0.0, 2.0])}
        active = draw.choice([None, "token", "pair"])
        return draw_batches(self.config, counts, draw.getrandbits(32), active=active, **options)

    def note_round(self, ids, active):
        """A round adds to the load, and outdates a dispatch that was not combined."""
        active = None if active is None else active.cpu()
        sent, _ = reference.destinations(self.config, self.rank.size, 0, ids.cpu(), active)
        sent = sent[:, : self.config.top_k]
        self.load += sent[sent >= 0].bincount(minlength=len(self.load))
        if self.uncombined:
            self.uncombined, self.stale = None, self.uncombined[1]

    def err(self, *mistakes):
        """Perhaps make some of these calls, on this rank alone."""
        for message, call in self.own.sample(mistakes, min(len(mistakes), self.own.randrange(3))):
            with pytest.raises(InputError, match=message):
                call()

    def err_while_pending(self, batch):
        exchange, layer = self.exchange, self.own.choice(self.layers)
        self.err(
            ("pending", lambda: exchange.dispatch(batch.x, batch.ids)),
            ("pending", lambda: exchange.start_combine(batch.x, self.stale)),
            ("pending", lambda: layer(batch.x)),
            ("pending", lambda: layer(batch.x, rounds=2)),
        )

    def call_layer(self, which=None, bad_id=False):
        draw, own, config = self.draw, self.own, self.config
        which = draw.randrange(len(self.layers)) if which is None else which
        model, layer = self.models[which], self.layers[which]
        batches = self.batches(draw.choice([1, 1, 3]) * config.max_tokens)
        needed = max(1, *(-(-len(batch.x) // config.max_tokens) for batch in batches))
        rounds = draw.choice([None, None, needed, np.int32(needed + 1)])
        batch = batches[self.rank.index].to(self.rank.device)
        x, options = batch.x, {"active": batch.active, "rounds": rounds}
        if bad_id := bad_id and len(x):
            batch.ids[-1, 0], options["active"] = own.choice([-2, 5000]), None
        if bad_id or own.random() < 0.4:
            ids = batch.ids.to(own.choice([torch.int32, torch.int64]))
            routing = batch.weights.to(own.choice([torch.float32, config.dtype])), ids
            options |= {"weights": routing[0], "ids": ids}
        else:
            routing = reference.route(
                x.double() @ model.router.double().T, config.top_k, **model.options
            )
        long = x.new_zeros(config.max_tokens + 1, config.hidden)
        self.err(
            ("x must be", lambda: layer(x.double(), **options)),
            ("x must have shape", lambda: layer(x[:, 8:], **options)),
            ("x must be dense", lambda: layer(x.float().to_sparse(), **options)),
            ("come together", lambda: layer(x, ids=batch.ids)),
            ("active must have shape", lambda: layer(x, active=x > 0)),
            ("need rounds=2", lambda: layer(long, rounds=1)),
            ("rounds must be an integer", lambda: layer(x, rounds=1.0)),
        )
        out = layer(x, **options)
        self.note_round(routing[1], options["active"])
        assert out.dtype == x.dtype
        assert_rows_within_rounding(out, model.expected(x, options["active"], routing), fp8=False)
        return bad_id

    def dispatch(self):
        exchange, config = self.exchange, self.config
        layout = self.draw.choice(["expert", "rank"])
        played = Round(self.rank, config, self.batches(config.max_tokens), layout)
        x, ids = played.mine.x, played.mine.ids
        long = x.new_zeros(config.max_tokens + 1, config.hidden)
        self.err(
            ("above max_tokens", lambda: exchange.dispatch(long, ids)),
            ("ids must be", lambda: exchange.start_dispatch(x, ids.float())),
            ("weights must have shape", lambda: exchange.dispatch(x, ids, x)),
            ("layout must be", lambda: exchange.dispatch(x, ids, layout="token")),
        )
        if self.own.random() < 0.5:
            got = played.dispatch(exchange)
        else:
            pending = played.start_dispatch(exchange)
            self.err_while_pending(played.mine)
            got = pending.wait()
            assert pending.wait() is got
        self.note_round(ids, played.mine.active)
        self.uncombined = played, got, played.experts(got)
        played.verify_dispatch()

    def combine(self):
        """Of the latest dispatch, however many steps ago that was."""
        if not self.uncombined:
            self.dispatch()
        exchange, (played, got, y) = self.exchange, self.uncombined
        self.err(
            ("stale", lambda: exchange.combine(y, self.stale)),
            ("y must have shape", lambda: exchange.combine(y[:, 8:], got)),
            ("out must be", lambda: exchange.start_combine(y, got, out=played.out.double())),
        )
        out = poison(torch.empty_like(played.out))
        if self.own.random() < 0.5:
            exchange.combine(y, got, out=out)
        else:
            pending = exchange.start_combine(y, got, out=out)
            self.err_while_pending(played.mine)
            assert pending.wait() is out
        self.uncombined, self.stale = None, got
        self.err(("stale", lambda: exchange.combine(y, got)))
        assert_same_bits("combine's result", out, played.expected_out())

    def check(self):
        self.exchange.check()
        assert_same_bits("expert_load", self.exchange.expert_load, self.load)

    def pass_a_bad_id(self):
        if self.call_layer(bad_id=self.own.random() < 0.5):
            with pytest.raises(InputError, match=r"is outside \[-1, "):
                self.exchange.check()
        self.check()

    def cast(self):
        which = self.draw.randrange(len(self.layers))
        layer = self.layers[which]
        if self.own.random() < 0.5:
            x = self.models[which].router[:1]
            layer.double()
            self.err(("experts", lambda: layer(x)), ("experts", lambda: layer(x, rounds=1)))
            layer.to(self.config.dtype)
        self.call_layer(which)

    def load_state(self):
        which = self.draw.randrange(len(self.layers))
        layer, model = self.layers[which], self.new_model()
        model.options, self.models[which] = self.models[which].options, model
        state = copy.deepcopy(model.layer(self.exchange).cpu().state_dict())
        for held, foreign in self.rank.gather((self.exchange.local_experts, state)):
            if held != self.exchange.local_experts:
                self.err(("saved with experts", partial(layer.load_state_dict, foreign)))
        if self.own.random() < 0.5:
            layer.load_state_dict(state)
        else:
            on_device = {name: tensor.to(self.rank.device) for name, tensor in state.items()}
            layer.load_state_dict(on_device, assign=True)

    def copy_layer(self):
        which = self.draw.randrange(len(self.layers))
        self.layers.append(copy.deepcopy(self.layers[which]))
        self.models.append(copy.deepcopy(self.models[which]))  # a layer loads into its tensors

    def reopen(self):
        """The layers' parts go on to a new exchange."""
        exchange, layers, x = self.exchange, self.layers, self.models[0].router[:1]
        self.rank.synchronize()
        self.rank.barrier()
        exchange.close()
        self.err(
            ("closed", lambda: layers[0](x)),
            ("closed", lambda: exchange.dispatch(x, x[:, : self.config.top_k].int())),
            ("closed", exchange.check),
        )
        self.open([lambda _, layer=layer: dict(layer.named_children()) for layer in layers])

    def fall_out_of_step(self):
        """One rank makes another call than the rest."""
        odd = self.rank.index == self.draw.randrange(self.rank.size)
        batch = self.batches(self.config.max_tokens)[self.rank.index].to(self.rank.device)
        dispatch = partial(self.exchange.dispatch, batch.x, batch.ids, batch.weights)
        first, second = (partial(layer, batch.x) for layer in self.layers[:2])
        calls = self.draw.choice(
            [
                (dispatch, partial(dispatch, layout="rank")),
                (first, second),
                (first, partial(first, rounds=1)),
                (partial(first, rounds=1), partial(first, rounds=2)),
            ]
        )
        if self.rank.size > 1:
            with pytest.raises(PeerError, match="out of step"):
                calls[odd]()
                self.exchange.check()
            with pytest.raises(PeerError):
                first()
        self.reopen()


# How often each step is drawn. Those of ROUNDS may run in any gradient mode.
ROUNDS = {"call_layer": 10, "dispatch": 4, "combine": 6, "check": 2, "pass_a_bad_id": 2}
OTHERS = {"cast": 2, "load_state": 2, "copy_layer": 1, "reopen": 0.5, "fall_out_of_step": 1}


def play(rank, seed):
    machine, weights = Machine(rank, seed), ROUNDS | OTHERS
    steps = machine.draw.choices(list(weights), weights.values(), k=STEPS)
    for count, step in enumerate([*steps, "check"], 1):
        mode = machine.own.choice([nullcontext, torch.no_grad, torch.inference_mode])
        try:
            with mode() if step in ROUNDS else nullcontext():
                getattr(machine, step)()
        except BaseException as error:
            error.add_note(f"{machine.config}, after {steps[:count]}")
            machine.exchange.close()
            raise
    machine.exchange.close()


@pytest.mark.parametrize(
    ("transport", "seed"),
    [pytest.param(name, seed, marks=marks_for(name)) for name in SEEDS for seed in SEEDS[name]],
)
def test_a_drawn_sequence_of_calls_is_right_or_refused(ranks, transport, seed):
    ranks.run(play, seed, world=WORLDS[seed % len(WORLDS)], transport=transport, timeout=300)
