"""Giving each feature of an input a scale of its own, where their sizes lie far apart."""

from dataclasses import replace

import torch

from bittrue.methods.method import Method
from bittrue.model.encodings.replanning import replan

_UNEVEN = 8.0  # the input's range over that of a feature


class SmoothInputs(Method):
    name = "smooth_inputs"

    def _is_uneven(self, name: str) -> bool:
        graph, samples = self.qmodel.simulation.graph, self.job.samples
        if not all(user.op == "linear" for user in graph.users[name]):
            return False
        given = (s.inputs[s.graph.inputs.index(name)] for s in samples if name in s.graph.inputs)
        low, high = torch.cat([x.reshape(-1, x.shape[-1]) for x in given]).aminmax(dim=0)
        widths, whole = (high - low)[high > low], high.max().clamp(min=0) - low.min().clamp(max=0)
        return len(widths) > 0 and bool(whole > _UNEVEN * widths.quantile(0.1))

    def applies(self) -> bool:
        plan, target = self.qmodel.plan, self.qmodel.target
        if target.abilities.compiled or not target.activations.smoothing:
            return False
        grids = (name for name in self.qmodel.simulation.graph.inputs if name in plan.grids)
        self._names = tuple(n for n in grids if not plan.grids[n].scaling and self._is_uneven(n))
        return bool(self._names)

    def run(self) -> None:
        simulation = self.qmodel.simulation
        replan(simulation, replace(simulation.setup.options, smoothed_inputs=self._names))
        self.job.observe()
