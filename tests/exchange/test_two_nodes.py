"""Two torchrun nodes on loopback, of five and four ranks: more than a window serves."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from harness import Rank
from harness.pools import free_port, rank_environment
from harness.rounds import MODES, SMALL, Round, in_mode

import epmoe


def main():
    dist.init_process_group("gloo")
    world, cpu = dist.group.WORLD, torch.device("cpu")
    rank = Rank(world.rank(), world.size(), cpu, "auto", None, world)
    with pytest.raises(epmoe.ConfigError, match="span 2 nodes"):
        rank.exchange(SMALL, transport="host")
    for seed, mode in enumerate(MODES):
        config, layout = in_mode(SMALL, mode)
        with rank.exchange(config) as exchange:
            assert exchange.transport == "collective"
            Round.draw(rank, config, seed, layout, masked=0.2).play(exchange)
    # Groups choose for themselves: ranks 0 to 3 share a node, and 4 to 8 do not.
    group, _ = dist.new_subgroups_by_enumeration([[0, 1, 2, 3], [4, 5, 6, 7, 8]])
    member = Rank(group.rank(), group.size(), cpu, "auto", group, group)
    with member.exchange(SMALL) as exchange:
        assert exchange.transport == ("host" if rank.index < 4 else "collective")
        Round.draw(member, SMALL).play(exchange)
    rank.barrier()
    print(f"rank {rank.index} passed\n", end="", flush=True)
    dist.destroy_process_group()


def test_auto_picks_the_collective_transport_across_nodes(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command += ["--run-path", "--start-method=fork"]  # torch loads twice, not eleven times
    log = tmp_path / "output"
    with log.open("a") as output:
        nodes = [
            subprocess.Popen(
                [*command, f"--node-rank={node}", f"--nproc-per-node={count}", __file__],
                env=rank_environment(),
                stdout=output,
                stderr=output,
            )
            for node, count in enumerate((5, 4))
        ]
    try:
        codes = [node.wait(240) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
        print(log.read_text())
    assert codes == [0, 0] and log.read_text().count(" passed\n") == 9


if __name__ == "__main__":
    main()
