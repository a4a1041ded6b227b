"""The decode loop of a server, on a toy model with random weights.

    torchrun --nproc-per-node 4 --max-restarts 3 examples/decode_server.py

It takes a GPU for each rank, or runs on the CPU where there is none.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F

import epmoe

BATCH_SIZES = (0, 1, 4)  # 0 is an idle rank, whose experts still serve the others
CONFIG = epmoe.MoEConfig(
    num_experts=16, top_k=2, hidden=64, max_tokens=BATCH_SIZES[-1], dtype=torch.float32
)


def load_weights(layer):
    """Stands in for a checkpoint: the router, gate_up and down of one layer."""
    generator = torch.Generator().manual_seed(layer)
    experts, hidden, inner = CONFIG.num_experts, CONFIG.hidden, 32
    shapes = (experts, hidden), (experts, 2 * inner, hidden), (experts, hidden, inner)
    return [torch.randn(shape, generator=generator) / shape[-1] ** 0.5 for shape in shapes]


class Scheduler:
    """Stands in for your scheduler. A request is a hidden state and the steps it has left."""

    def __init__(self, requests):
        self.waiting, self.finished = list(requests), []

    def next_batch(self):
        states = [state for state, _ in self.waiting[: CONFIG.max_tokens]]
        return torch.stack(states) if states else torch.empty(0, CONFIG.hidden)

    def finish_step(self, states):
        served, self.waiting = self.waiting[: len(states)], self.waiting[len(states) :]
        for state, (_, steps) in zip(states, served, strict=True):
            (self.waiting if steps > 1 else self.finished).append((state, steps - 1))


class Decoder:
    """One exchange serves all layers, and on a GPU each batch size has its graph."""

    def __init__(self, exchange):
        self.exchange, self.layers, self.graphs = exchange, [], {}
        for layer in range(2):
            router, *weights = load_weights(layer)
            mine = (tensor[exchange.local_experts].to(exchange.device) for tensor in weights)
            router = epmoe.Router(router.to(exchange.device))
            self.layers.append(epmoe.MoELayer(exchange, router, epmoe.Experts(*mine)))
        self.x = torch.zeros(CONFIG.max_tokens, CONFIG.hidden, device=exchange.device)
        self.active = torch.zeros(CONFIG.max_tokens, dtype=torch.bool, device=exchange.device)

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
        if self.x.is_cuda and not self.graphs:
            self.capture()
        size = min(size for size in BATCH_SIZES if size >= len(batch))  # each rank picks its own
        self.x[: len(batch)] = batch
        self.active.copy_(torch.arange(CONFIG.max_tokens) < len(batch))  # padding is not sent
        if self.graphs:
            graph, out = self.graphs[size]
            graph.replay()
        else:
            out = self.forward(size)
        self.exchange.check()  # the outputs of a failed step must reach no client
        return out[: len(batch)].to("cpu", copy=True)


def decode(decoder, scheduler, control):
    """Steps until no rank has work, and returns True; or False once any rank has failed."""
    while True:
        failed = False
        try:
            scheduler.finish_step(decoder.step(scheduler.next_batch()))
        except epmoe.PeerError as error:
            print(f"rank {dist.get_rank()}: {error}")
            failed = True
        status = torch.tensor([failed, len(scheduler.waiting)])
        dist.all_reduce(status, group=control)
        if status[0] or not status[1]:
            return not status[0]


def serve(scheduler, device, timeout=60.0, attempts=3):
    """Returns the number of restarts. A request goes on from its last good step."""
    control = dist.new_group(backend="gloo")
    for restarts in range(attempts):
        # NVSHMEM cannot start twice in a process, so a restart takes PyTorch's windows.
        transport = "symm_mem" if restarts and device.type == "cuda" else "auto"
        with epmoe.Exchange(
            CONFIG, group=dist.new_group(), device=device, transport=transport, timeout=timeout
        ) as exchange:
            if decode(Decoder(exchange), scheduler, control):
                return restarts
    raise SystemExit(f"the exchange failed {attempts} times")


def join(device):
    """torchrun's store outlives a restart, and holds the addresses of the ranks that have ended."""
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"start-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)


def main():
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    join(device)
    rank = dist.get_rank()
    scheduler = Scheduler((torch.randn(CONFIG.hidden), 3 + i) for i in range(2 * rank))
    restarts = serve(scheduler, device)
    print(f"rank {rank}: {len(scheduler.finished)} requests, {restarts} restarts\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
