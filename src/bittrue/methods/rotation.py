"""Spreading each token's largest values over its channels, by a Hadamard rotation."""

from dataclasses import replace

from bittrue.methods.method import Method
from bittrue.model.encodings.replanning import replan


class Rotate(Method):
    """A language model always has it. Other transformers are faster without, if they can be."""

    name = "rotate"

    def applies(self) -> bool:
        options, judge = self.qmodel.simulation.setup.options, self.job.judge
        return options.per_token and not options.rotates and judge is not None and judge.margin < 0

    @property
    def detail(self) -> str:
        return "each linear layer's input is rotated, and the file is slower"

    def run(self) -> None:
        simulation = self.qmodel.simulation
        replan(simulation, replace(simulation.setup.options, rotates=True))
        self.job.observe()
