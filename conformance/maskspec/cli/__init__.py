"""The entrances that gate a merge: the command line with its worker, and pytest items."""


def main() -> None:
    from maskspec.cli.commands import run  # `import maskspec` needs neither click nor rich.

    run()
