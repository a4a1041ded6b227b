"""`epmoe bench`: each stage beside its peers and its floor."""


def main(arguments: list[str]) -> int:
    from epmoe.cli.bench.command import run  # here, so that the ranks load no Hydra

    return run(arguments)
