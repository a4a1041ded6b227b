"""A long run of rounds by graph replay, with every bit checked on the device.

    python tests/soak.py [--rounds 1000000] [--ranks 8]

Ranks that share a GPU need MPS. A script of rounds, with mixed layouts, uneven batches and
uncombined dispatches, is checked against the reference once. A new exchange, whose step number is
about to wrap, then replays it under random delays, with payloads scaled anew for each replay.
On Hopper, three fused layers follow, each for a fortieth as many rounds.
"""

import argparse
import random
import sys
import time

import torch
from harness import Ranks
from harness.rounds import SMALL, SMALL_REDUCED, Round, poison
from layer.test_fused import drift

SCRIPT_ROUNDS = 125
DELAY_PATTERNS = 4
DELAY_CYCLES = 10_000


class Tape:
    """Tensors end to end in one buffer, so that one kernel scales or compares them all."""

    def __init__(self, tensors):
        self.original = torch.cat([tensor.flatten() for tensor in tensors])
        self.buffer = self.original.clone()
        pieces = self.buffer.split([tensor.numel() for tensor in tensors])
        self.views = [piece.view(t.shape) for piece, t in zip(pieces, tensors, strict=True)]

    def wrong_values(self, scale=1):
        return (self.buffer.view(torch.int16) != (self.original * scale).view(torch.int16)).sum()


def indices_of(got, used):
    if got.layout == "rank":
        return [got.ids.flatten()]
    return [got.assist_info[: len(used)].flatten(), got.expert_token_nums, got.recv_count]


class Script:
    def __init__(self, rank, config):
        self.rank, self.rounds, self.used, self.combines = rank, [], [], []
        draw, ys, rows, indices, outs = random.Random(0), [], [], [], []
        with rank.exchange(config) as exchange:
            for seed in range(SCRIPT_ROUNDS):
                layout = draw.choice(["expert", "expert", "rank"])
                tokens = [draw.choice([0, 1, 7, 16, 16]) for _ in range(rank.size)]
                skew = draw.choice([0.0, 1.0, 8.0])
                played = Round.draw(rank, config, seed, layout, tokens, masked=0.1, skew=skew)
                got = played.dispatch(exchange)
                if layout == "rank":
                    used = (got.ids >= 0).any(1).nonzero()[:, 0]
                else:
                    used = torch.arange(int(got.recv_count), device=rank.device)
                rows.append((got.x if layout == "rank" else got.expand_x)[used])
                indices.append(torch.cat(indices_of(got, used)))
                ys.append(played.experts(got))
                exchange.combine(ys[-1], got, out=played.out)
                exchange.check()
                played.verify()
                self.combines.append(draw.random() < 0.95)
                outs.append(played.out if self.combines[-1] else played.out[:0])
                self.rounds.append(played)
                self.used.append(used)
        self.xs, self.ys = Tape([played.mine.x for played in self.rounds]), Tape(ys)
        self.rows, self.indices, self.outs = Tape(rows), Tape(indices), Tape(outs)
        self.scale = torch.ones((), dtype=config.dtype, device=rank.device)
        self.wrong = torch.zeros((), dtype=torch.int64, device=rank.device)

    def play(self, exchange, delays):
        def dawdle():
            if self.rank.device.type == "cuda" and delays.random() < 0.05:
                torch.cuda._sleep(delays.randrange(DELAY_CYCLES))

        # A power of two changes no rounding, so the expected results scale with the payloads.
        self.scale.copy_(torch.where(self.scale < 1000, self.scale * 2, 2.0**-10))
        for tape in (self.xs, self.ys):
            torch.mul(tape.original, self.scale, out=tape.buffer)
        for tape in (self.rows, self.indices, self.outs):
            poison(tape.buffer)
        for n, (played, used) in enumerate(zip(self.rounds, self.used, strict=True)):
            dawdle()
            mine = played.mine
            got = exchange.dispatch(self.xs.views[n], mine.ids, mine.weights, layout=played.layout)
            dawdle()
            if played.layout == "rank":
                torch.index_select(got.x, 0, used, out=self.rows.views[n])
            else:
                torch.mul(got.expand_x[: len(used)], 1, out=self.rows.views[n])
            torch.cat(indices_of(got, used), out=self.indices.views[n])
            if self.combines[n]:
                exchange.combine(self.ys.views[n], got, out=self.outs.views[n])
        self.wrong += self.rows.wrong_values(self.scale) + self.outs.wrong_values(self.scale)
        self.wrong += self.indices.wrong_values()


def soak(rank, config, rounds):
    """Returns the rounds played, the seconds that they took and the values that were wrong."""
    script, delays = Script(rank, config), random.Random(rank.index)
    with rank.exchange(config) as exchange:
        Round.draw(rank, config).dispatch(exchange)  # allocates the results outside any graph

        def recorded():
            if rank.device.type == "cpu":
                return lambda: script.play(exchange, delays)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                script.play(exchange, delays)
            return graph.replay

        replays = [recorded() for _ in range(DELAY_PATTERNS)]
        count = -(-rounds // SCRIPT_ROUNDS)
        rank.barrier()
        start = time.monotonic()
        for _ in range(count):
            delays.choice(replays)()
        exchange.check()
        return count * SCRIPT_ROUNDS, time.monotonic() - start, int(script.wrong)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=1_000_000)
    parser.add_argument("--ranks", type=int, default=8, choices=range(1, 9))
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ranks, failed = Ranks(), False
    try:
        for config in (SMALL, SMALL_REDUCED):
            results = ranks.run(
                soak, config, options.rounds // 2, world=options.ranks, device=device, timeout=3600
            )
            (rounds, *_), seconds, wrong = zip(*results, strict=True)
            print(
                f"{options.ranks} ranks on {device}, combine={config.combine}: {rounds} rounds in "
                f"{max(seconds):.1f} s, {sum(wrong)} wrong values",
                flush=True,
            )
            failed |= any(wrong)
        on_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
        for case in ("waves", "reduced_waves", "fp8_prefill") * on_hopper:
            replays = options.rounds // 800
            wrong = ranks.run(
                drift, case, replays, world=options.ranks, device=device, timeout=3600
            )
            print(f"fused, {case}: {20 * replays} rounds, {sum(wrong)} wrong values", flush=True)
            failed |= any(wrong)
    finally:
        ranks.close()
    return int(failed)


if __name__ == "__main__":
    import soak as by_name  # ranks import a function by its module's name

    sys.exit(by_name.main())
