"""The decode loop of a server that rebalances its experts and outlives a rank.

    torchrun --nproc-per-node 4 examples/decode_server.py --lose 2

The model is a toy with random weights. It takes a GPU for each rank, or else runs on the CPU.
"""

import argparse
import itertools
import json
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_file

import epmoe

LAYERS, EXPERTS, TOP_K, HIDDEN, INNER = 2, 16, 2, 64, 32
BATCH_SIZES = (0, 1, 8)  # 0 is an idle rank, whose experts still serve the others
REBALANCE_STEPS = 5  # a real server waits for thousands


def make_config(ranks):
    """With so many spare slots that any one rank's experts fit on the others."""
    spare_slots = ranks * -(-EXPERTS // max(ranks - 1, 1)) - EXPERTS
    shape = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "dtype": torch.float32}
    return epmoe.MoEConfig(**shape, max_tokens=BATCH_SIZES[-1], spare_slots=spare_slots)


def load_weights(layer):
    """The router, gate_up and down of one layer."""
    generator = torch.Generator().manual_seed(layer)
    shapes = (EXPERTS, HIDDEN), (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
    return [torch.randn(shape, generator=generator) / shape[-1] ** 0.5 for shape in shapes]


def save_checkpoint(folder):
    """Stands in for your model's."""
    tensors = {}
    for layer in range(LAYERS):
        names = "gate.weight", "experts.gate_up_proj", "experts.down_proj"
        for name, tensor in zip(names, load_weights(layer), strict=True):
            tensors[f"model.layers.{layer}.mlp.{name}"] = tensor
    save_file(tensors, Path(folder, "model.safetensors"))
    config = {"model_type": "mixtral", "hidden_act": "silu", "num_experts_per_tok": TOP_K}
    Path(folder, "config.json").write_text(json.dumps(config))


class Scheduler:
    """Stands in for your scheduler. A request is a hidden state and the steps it has left."""

    def __init__(self, requests, last_step=None):
        self.waiting, self.finished = list(requests), []
        self.steps, self.last_step = 0, last_step

    def next_batch(self):
        self.steps += 1
        if self.steps == self.last_step:
            os._exit(0)  # without a word, as in a crash; on another code torchrun ends all ranks
        states = [state for state, _ in self.waiting[: BATCH_SIZES[-1]]]
        return torch.stack(states) if states else torch.empty(0, HIDDEN)

    def finish_step(self, states):
        served, self.waiting = self.waiting[: len(states)], self.waiting[len(states) :]
        for state, (_, steps) in zip(states, served, strict=True):
            (self.waiting if steps > 1 else self.finished).append((state, steps - 1))


class Decoder:
    """One exchange serves all layers, and on a GPU each batch size has its graph."""

    def __init__(self, exchange, checkpoint):
        self.exchange, self.graphs = exchange, {}
        self.layers = [
            epmoe.MoELayer.from_pretrained(checkpoint, layer, exchange) for layer in range(LAYERS)
        ]
        self.x = torch.zeros(BATCH_SIZES[-1], HIDDEN, device=exchange.device)
        self.active = torch.zeros(BATCH_SIZES[-1], dtype=torch.bool, device=exchange.device)
        if self.x.is_cuda:
            self.capture()

    def forward(self, size):
        x = self.x[:size]
        for layer in self.layers:
            x = x + layer(F.rms_norm(x, x.shape[1:]), active=self.active[:size], rounds=1)
        return x

    def capture(self):
        for size in BATCH_SIZES:
            self.forward(size)  # compiles the kernels; a real step, so every rank takes it
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.graphs[size] = graph, self.forward(size)

    def step(self, batch):
        size = min(size for size in BATCH_SIZES if size >= len(batch))  # each rank picks its own
        self.x[: len(batch)] = batch
        self.active.copy_(torch.arange(len(self.active)) < len(batch))  # padding is not sent
        if self.graphs:
            graph, out = self.graphs[size]
            graph.replay()
        else:
            out = self.forward(size)
        self.exchange.check()  # the outputs of a failed step must reach no client
        return out[: len(batch)].to("cpu", copy=True)


def add_up(exchange, values):
    """Sums up to H numbers over the ranks that are alive, where an all-reduce would wait for all.

    One token goes to each rank, which answers it with its own values.
    """
    ranks, device = exchange.world_size, exchange.device
    ids = torch.full((ranks, TOP_K), -1)
    ids[:, 0] = torch.stack([own[0] for own in torch.arange(EXPERTS).tensor_split(ranks)])
    got = exchange.dispatch(
        torch.zeros(ranks, HIDDEN, device=device), ids.to(device), layout="rank"
    )
    got.y[:, : len(values)] = values
    answers = exchange.combine(got.y, got)
    exchange.check()
    return answers[:, : len(values)].sum(0).cpu()


def rebalance(layer, excluded):
    """Hot experts get replicas, and lost ones come back from the checkpoint."""
    exchange = layer.exchange
    placement = epmoe.plan_placement(
        add_up(exchange, layer.expert_load),
        exchange.world_size,
        spare_slots=exchange.config.spare_slots,
        current=layer.placement,
        excluded=excluded,
    )
    layer.rebalance(placement)
    layer.expert_load.zero_()


def decode(decoder, scheduler, excluded):
    """Steps until no rank has work."""
    for step in itertools.count():
        if not add_up(decoder.exchange, torch.tensor([len(scheduler.waiting)])):
            return
        if step % REBALANCE_STEPS == 0:
            for layer in decoder.layers:
                rebalance(layer, excluded)
        scheduler.finish_step(decoder.step(scheduler.next_batch()))


def serve(decoder, scheduler):
    """Returns the ranks that it has lost. A request goes on from its last good step."""
    excluded = []
    while True:
        try:
            decode(decoder, scheduler, excluded)
            return excluded
        except epmoe.PeerError as error:
            excluded = decoder.exchange.exclude(error.ranks)  # raises on a rank that is excluded


def join(device):
    """torchrun's store outlives a restart, and holds the addresses of the ranks that have ended."""
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"start-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--lose", type=int, metavar="RANK", help="a rank to end in its eighth step")
    parser.add_argument("--timeout", type=float, default=10.0, help="seconds to wait for a rank")
    options = parser.parse_args()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    join(device)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if options.lose is not None and not (ranks > 1 and 0 <= options.lose < ranks):
        parser.error(f"--lose must be one of several ranks, got {options.lose} of {ranks}")
    requests = [(torch.randn(HIDDEN), 10 + i) for i in range(4 * rank)]
    scheduler = Scheduler(requests, last_step=8 if rank == options.lose else None)
    with (
        tempfile.TemporaryDirectory() as checkpoint,
        epmoe.Exchange(make_config(ranks), device=device, timeout=options.timeout) as exchange,
    ):
        save_checkpoint(checkpoint)
        lost = serve(Decoder(exchange, checkpoint), scheduler)
    print(
        f"rank {rank}: {len(scheduler.finished)} of {len(requests)} requests, lost {lost}\n", end=""
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
