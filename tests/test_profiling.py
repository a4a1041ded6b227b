"""Stages have names in a profile, and a straggler shows in the waits."""

import time

import pytest
import torch
from harness import on_ranks
from harness.rounds import SMALL, Round

import epmoe


def test_every_stage_is_labelled(device):
    config = epmoe.MoEConfig(num_experts=4, top_k=2, hidden=64, max_tokens=3, dtype=torch.bfloat16)
    x, gate_up, down = (
        torch.randn(shape, dtype=config.dtype, device=device)
        for shape in ((3, 64), (4, 128, 64), (4, 64, 64))
    )
    activities = [torch.profiler.ProfilerActivity.CPU]
    with epmoe.Exchange(config, device=device) as exchange:
        with torch.profiler.profile(activities=activities) as profile:
            weights, ids = epmoe.route(x[:, :4], 2)
            epmoe.group_by_expert(ids, 4)
            got = exchange.dispatch(x, ids, weights)
            y = epmoe.expert_ffn(got.expand_x, got.expert_token_nums, gate_up, down)
            exchange.start_combine(y, got).wait()
        exchange.check()
    labels = {event.name for event in profile.events() if event.name.startswith("epmoe.")}
    stages = ("route", "group_by_expert", "dispatch", "expert_ffn", "start_combine", "wait_combine")
    assert labels == {f"epmoe.{stage}" for stage in stages}


@on_ranks(4)
def test_a_straggler_is_the_rank_most_waited_for(rank):
    played = Round.draw(rank, SMALL)
    with rank.exchange(SMALL) as exchange:
        played.play(exchange)  # first uses are slow, and on a different rank each time
        with pytest.raises(epmoe.InputError, match="profile=True"):
            exchange.wait_seconds()
    with rank.exchange(SMALL, profile=True) as exchange:
        if rank.index == 2:
            time.sleep(1.5)
        played.play(exchange)
        waits = exchange.wait_seconds()
    assert len(waits) == rank.size
    assert rank.index == 2 or max(range(rank.size), key=waits.__getitem__) == 2
