"""Giving a model's inputs and outputs the bits that they need, before anything else is judged."""

import torch

from bittrue.calibration.ranges import returned_grids
from bittrue.errors import and_more
from bittrue.graph.float_run import FloatRun
from bittrue.methods.escalation import WHAT, take
from bittrue.methods.method import Method
from bittrue.methods.output_kinds import is_waveform, may_be_waveform
from bittrue.methods.remedies import Remedies, Rung


class WidenEnds(Method):
    name = "widen_ends"
    is_judged = False

    def _sounds(self) -> set[str]:
        """A waveform's quiet parts are heard as well as its loud ones, and 8 bits drown them."""
        sample, producers = self.job.samples[0], self.qmodel.plan.producers
        graph, names = sample.graph, [*sample.graph.inputs, *sample.graph.outputs]
        if not any(graph[n].is_float and may_be_waveform(graph[n].example) for n in names):
            return set()
        values = *sample.inputs, *FloatRun(graph, self.qmodel.model, sample.inputs).run()
        found = set()
        for name, x in zip(names, values, strict=True):
            if torch.is_tensor(x) and is_waveform(x):
                while (
                    name not in producers
                    and (user := graph.only_user(name))
                    and "weight" not in user.args
                ):
                    name = user.name  # an input's grid may lie a few steps on
                found.update([producers[name].grid or ""] if name in producers else [])
        return found

    def _too_coarse(self) -> set[str]:
        """Where its own rounding ruins an output, no gain before that would show."""
        judge, keys = self.job.judge, returned_grids(self.qmodel)
        if judge is None or not keys or judge.margin >= 0:
            return set()
        return keys if judge.margin_with(keys) < 0 else set()

    def applies(self) -> bool:
        if Rung.ACTIVATIONS not in self.job.free:
            return False
        keys = {("activation", key) for key in self._sounds() | self._too_coarse()}
        found = Remedies(self.qmodel, False).on(Rung.ACTIVATIONS) if keys else []
        self._remedies = [remedy for remedy in found if remedy.removes & keys]
        return bool(self._remedies)

    @property
    def detail(self) -> str:
        return f"{WHAT[Rung.ACTIVATIONS]} for {and_more([x.name for x in self._remedies])}"

    def run(self) -> None:
        take(self.job, self._remedies)
