"""For launchers that take a module: `torchrun -m compressor compress ...`."""

from compressor.cli.commands import main

main(prog_name="gatecut")
