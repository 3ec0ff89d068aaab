"""The factors of equalization: those that make the predicted noise in the outputs least."""

import math

import torch
from torch import Tensor

from bittrue.graph.gates import is_unscaling
from bittrue.methods.noise_terms import Group, Term, activation_noise, bias_noise, weight_noise
from bittrue.methods.sensitivity import ChannelStatistics
from bittrue.model.quantized_model import QuantizedModel
from bittrue.planning.scalings import products, tied_sets, ties
from bittrue.quantized.layers import Layer

_CAUTION = 4.0
_BEFORE_GATES = 2.0, 0.25  # less caution, and less of the swing: no ReLU has made them sparse
_MAX_LOG_GAIN = math.log(1000)
_NEAR_CEILING = 0.9
_MOST_CODE, _ROUNDED_DOWN = 127, 0.2  # a code that is rounded down stretches its channel
# The share of a tensor's reach that a tuned range keeps, and the octaves that double its noise.
_KEPT, _CLIPPABLE = 0.8, 0.35


def _guess_extremes(layer: Layer) -> Tensor:
    """Each output channel's likely range with no data: three deviations about the mean."""
    gain, mean = layer.affine
    spread = gain.abs() * layer.raw.flatten(1).norm(dim=1).cpu()
    for node in (layer.graph[name] for name in layer.step.folded):
        if node.op == "batch_norm":
            centre, variance = (
                layer.constants.on_cpu(node.args[k]) for k in ("running_mean", "running_var")
            )
            bias = layer.operator.bias(layer.node)
            mean = mean + gain * (centre - (0 if bias is None else layer.constants.on_cpu(bias)))
            spread = gain.abs() * variance.sqrt()
            break
    return torch.stack([mean - 3 * spread, mean + 3 * spread]).clamp(*layer.step.bounds)


class _Set:
    """Scalings that are tied together. `index` gives each one's places among the free gains."""

    def __init__(
        self, qmodel: QuantizedModel, keys: list[str], links: list[tuple[str, str, int]]
    ) -> None:
        self.keys, spans = keys, qmodel.quantizers.scaling_spans
        labels = {key: torch.arange(spans[key].start, spans[key].stop) for key in keys}
        links, settled = [link for link in links if link[0] in labels], False
        while not settled:
            settled = True
            for first, second, start in links:
                a, b = labels[first][max(start, 0) :], labels[second][max(-start, 0) :]
                a, b = a[: len(b)], b[: len(a)]
                settled &= a.equal(b)
                b.copy_(a.copy_(a.minimum(b)))
        distinct, places = torch.cat(list(labels.values())).unique(return_inverse=True)
        self.size = len(distinct)
        self.index = dict(zip(keys, places.split([len(x) for x in labels.values()]), strict=True))

    def most(self, found: list[tuple[str, Tensor]]) -> Tensor:
        """The greatest of these (2, channels) at each place. It is zero where none has one."""
        total = torch.zeros(2, self.size, dtype=torch.float64)
        if found:
            places = torch.cat([self.index[key] for key, _ in found]).expand(2, -1)
            values = torch.cat([x.cpu().double() for _, x in found], 1)
            total.scatter_reduce_(1, places, values, "amax", include_self=False)
        return total


class Gains:
    """The problem is convex in the logarithms of the gains."""

    def __init__(self, qmodel: QuantizedModel, measured: ChannelStatistics | None) -> None:
        self._qmodel, self._plan, self._measured = qmodel, qmodel.plan, measured
        plan, graph = qmodel.plan, qmodel.simulation.graph
        self._layers = [layer for layer in qmodel.simulation.layers() if layer.step.operands]
        links, free = list(ties(plan, graph)), tied_sets(plan, graph, with_products=False)
        self.sets = [_Set(qmodel, k, links) for k in free if not plan.scalings[k[0]].smoothed]
        self._set_of = {key: each for each in self.sets for key in each.keys}
        self._products = products(plan)
        derived = {self._set_of[key] for key, *_ in self._products}
        self._free = [each for each in self.sets if each not in derived]
        self._nodes: dict[_Set, list[tuple[str, str]]] = {each: [] for each in self.sets}
        for name in (name for grid in plan.grids.values() for name in grid.nodes):
            if (key := plan.scaling_of(name)) in self._set_of:
                self._nodes[self._set_of[key]].append((key, name))
        self._whole = {each: self._group(each) for each in self.sets}
        self._groups = {
            key: Group(group.shift[index], group.reach[:, index])
            for each, group in self._whole.items()
            for key, index in each.index.items()
        }
        self._ceilings: dict[_Set, float] = {}
        for step in (x.step for x in self._layers if not plan.hardware.clamps_by_channel):
            if (each := self._set_of.get(step.writes_scaled or "")) and math.isfinite(
                step.bounds[1]
            ):
                self._ceilings[each] = min(self._ceilings.get(each, math.inf), step.bounds[1])
        self._terms = self._all_terms()
        self._gains = self._solved() if self.sets else {}

    def _writers(self, each: _Set) -> list[tuple[str, Layer]]:
        return [(k, x) for x in self._layers if (k := x.step.writes_scaled or "") in each.index]

    def _seen(
        self, table: dict[tuple[str, int], Tensor], nodes: list[tuple[str, str]]
    ) -> list[tuple[str, Tensor]]:
        found = ((key, table.get((name, self._plan.scalings[key].axis))) for key, name in nodes)
        return [(key, x) for key, x in found if x is not None]

    def _group(self, each: _Set) -> Group:
        quantizers, signs = self._qmodel.quantizers, torch.tensor([[-1], [1]])
        if quantizers.calibrated < 0.5:
            ends = [(key, _guess_extremes(layer)) for key, layer in self._writers(each)]
        else:
            spans = ((key, quantizers.scaling_spans[key]) for key, _ in self._nodes[each])
            ends = [(key, quantizers.channel_ranges[:, span].cpu()) for key, span in spans]
        low, high = each.most([(key, x * signs) for key, x in ends]) * signs
        # High-bias absorption: what a channel never goes below moves into the next layer's bias.
        shiftable = self._plan.scalings[each.keys[0]].shiftable
        shift = (low - 0.25 * (high - low)).clamp(min=0) * shiftable * (high > low)
        reach = torch.stack([shift - low, high - shift]).clamp(min=0)
        # A channel that was quiet in calibration need not stay so.
        reach = reach + 0.05 * reach.median(1, keepdim=True).values + 1e-4 * reach.max() + 1e-20
        if self._measured is not None:
            roomy = self._with_headroom(reach, each, self._measured.peaks)
            reach = roomy.minimum(reach.amax(1, keepdim=True))
        return Group(shift, reach)

    def _with_headroom(
        self, reach: Tensor, each: _Set, peaks: dict[tuple[str, int], Tensor]
    ) -> Tensor:
        """How far each channel may reach on other data.

        Two halves of the data nearly agree on a busy channel, and not at all on one that fires for
        few inputs. Stretching such a channel over the whole grid would clip it later. How far it
        swings before its ReLU says something even about a channel that never fired.
        """
        seen = each.most(self._seen(peaks, self._nodes[each]))
        sums = [(key, layer.step.last_folded) for key, layer in self._writers(each)]
        swing = each.most(self._seen(peaks, sums)).amax(0)
        apart = (seen + 0.01 * seen.median() + 1e-20).log().diff(dim=0)[0].abs().clamp(max=5)
        caution, swings = _BEFORE_GATES if self._unscalings(each) else (_CAUTION, 1.0)
        return reach * (caution * (apart + apart.square().mean().sqrt())).exp() + swings * swing

    def _reach_of(self, key: str, name: str) -> Tensor:
        """One tensor may need less than its set does, as a gated activation's result does below."""
        reach, each, measured = self._groups[key].reach, self._set_of[key], self._measured
        if measured is None or not (own := self._seen(measured.reach, [(key, name)])):
            return reach
        whole = each.most(self._seen(measured.reach, self._nodes[each]))[:, each.index[key]]
        floor = 0.02 * whole.median(1, keepdim=True).values + 1e-20
        share = (own[0][1] + floor) / (whole + floor)
        return reach * share.maximum(share.median(1, keepdim=True).values)

    def _all_terms(self) -> list[tuple[set[_Set], Term]]:
        """Each with the sets that it depends on."""
        groups, measured, terms = self._groups, self._measured, []
        guessed = {key: torch.zeros_like(group.shift) for key, group in groups.items()}
        for layer in self._layers:
            keys = groups.keys() & {layer.step.reads_scaled, layer.step.writes_scaled}
            if keys and not is_unscaling(layer.node):  # whose weight will be exact
                own = [weight_noise(layer, groups, measured, guessed)]
                if measured and self._plan.bias_bits(layer.step) == 16:
                    own.append(bias_noise(layer, groups, measured))
                terms += [({self._set_of[key] for key in keys}, term) for term in own]
        for grid in (grid for grid in self._plan.grids.values() if grid.scaling in groups):
            parts = []
            for key, name in ((self._plan.scaling_of(name) or "", name) for name in grid.nodes):
                harms = (
                    self._seen(measured.harm, [(key, name)]) if measured else [(key, guessed[key])]
                )
                parts += [(key, self._reach_of(key, name), harm) for _, harm in harms]
            if parts:
                terms.append(({self._set_of[parts[0][0]]}, activation_noise(parts, grid.format)))
        return terms

    def _gain(self, each: _Set, log: Tensor) -> Tensor:
        if each in self._ceilings:
            return _under_one_ceiling(log.exp(), self._whole[each], self._ceilings[each])
        return log.exp()

    def _by_key(self, gains: dict[_Set, Tensor]) -> dict[str, Tensor]:
        """From those of the free sets."""
        found = {key: gain[at] for each, gain in gains.items() for key, at in each.index.items()}
        for key, first, second in self._products:
            each, product = self._set_of[key], found[first] * found[second]
            gain = product.new_ones(each.size).scatter(0, each.index[key], product)
            found |= {own: gain[at] for own, at in each.index.items()}
        return found

    def _solved(self) -> dict[_Set, Tensor]:
        logs = {each: torch.zeros(each.size).double().requires_grad_() for each in self._free}
        # Adam takes like steps for every channel, however little its layer adds to the total.
        optimizer, steps = torch.optim.Adam(logs.values(), betas=(0.8, 0.95), eps=1e-12), 60
        with torch.enable_grad():
            for step in range(steps if self._terms else 0):
                optimizer.param_groups[0]["lr"] = 0.3 * (1 - step / steps)
                optimizer.zero_grad()
                gains = self._by_key({each: self._gain(each, log) for each, log in logs.items()})
                noise = torch.stack([term(gains) for _, term in self._terms]).sum()
                (noise + 1e-100).log().backward()
                optimizer.step()
        return {each: self._finished(each, log.detach()) for each, log in logs.items()}

    def _finished(self, each: _Set, log: Tensor) -> Tensor:
        gain = self._gain(each, (log - log.median()).clamp(-_MAX_LOG_GAIN, _MAX_LOG_GAIN))
        if each in self._ceilings:
            return gain
        for key, layer in self._writers(each):
            # A ceiling below the top of the grid costs the device an operation. With per-channel
            # weights little is lost by lifting it to the top.
            if layer.format.per_channel and layer.step.bounds[0] == 0:
                own, group = gain[each.index[key]], self._groups[key]
                room = (layer.step.bounds[1] - group.shift).clamp(min=1e-20)
                gain[each.index[key]] = own.maximum(
                    (own * group.reach[1].minimum(room)).max() / room
                )
        gain = gain * self._filling(each, gain)
        undoing = [x for x in self._unscalings(each) if not x.format.per_channel]
        return _snapped(gain, abs(float(undoing[0].affine[0][0]))) if undoing else gain

    def _filling(self, each: _Set, gain: Tensor) -> float:
        """The common factor with which the set's tensors best fill grids of powers of two."""
        plan, measured = self._plan, self._measured
        factors = 2 ** torch.linspace(-0.5, 0.5, 17, dtype=torch.float64)
        noise = torch.zeros_like(factors)
        for key, name in self._nodes[each] if measured else ():
            fmt, place = (
                plan.grids[plan.producers[name].grid or ""].format,
                (name, plan.scalings[key].axis),
            )
            if fmt.power_of_two and measured and place in measured.reach:
                own = gain[each.index[key]]
                over = ((measured.reach[place] * own).max() * _KEPT * factors + 1e-30).log2() % 1
                # Just over a power of two, clipping costs less than the next one does.
                loss = torch.minimum(4 ** (1 - over), 1 + (over / _CLIPPABLE) ** 2)
                size = (measured.reach[place] * own).max() ** 2
                noise += loss * size * (measured.harm[place] / own**2).sum()
        return float(factors[noise.argmin()]) if noise.any() else 1.0

    def _unscalings(self, each: _Set) -> list[Layer]:
        return [
            x for x in self._layers if x.step.reads_scaled in each.index and is_unscaling(x.node)
        ]

    def worth(self) -> tuple[float, list[tuple[list[Layer], float]]]:
        """The noise that is left, as a share of the outputs. And for each set that passes through
        gates: the layers that it needs for them, and the noise that it removes.
        """
        unit = 12 * (self._measured.rows if self._measured else 1)
        gains = self._by_key(self._gains)
        after, found = [float(term(gains)) / unit for _, term in self._terms], []
        joined = [{self._set_of[key] for key in keys} for keys in self._products]
        for each in self.sets:
            if layers := self._unscalings(each):
                related = {each}.union(*(sets for sets in joined if each in sets))
                ones = {x: torch.ones_like(own) for x, own in self._gains.items() if x in related}
                without, pairs = (
                    self._by_key(self._gains | ones),
                    zip(self._terms, after, strict=True),
                )
                gain = sum(
                    float(term(without)) / unit - x for (of, term), x in pairs if of & related
                )
                found.append((layers, gain))
        return sum(after), found

    def apply(self) -> None:
        quantizers = self._qmodel.quantizers
        for key, gain in self._by_key(self._gains).items():
            both = torch.stack([gain, self._groups[key].shift])
            quantizers.scaling[:, quantizers.scaling_spans[key]] = both.float()


def _snapped(gain: Tensor, slope: float) -> Tensor:
    """Gains for which the weights `slope / gain` are whole codes at one power-of-two scale."""
    scale = (slope / gain.min() / _MOST_CODE).log2().ceil().exp2()
    return slope / ((slope / gain / scale - _ROUNDED_DOWN).ceil().clamp(min=1) * scale)


def _under_one_ceiling(gain: Tensor, group: Group, ceiling: float) -> Tensor:
    """Gains for a device whose clamp is the same for all channels, and applies after them.

    No channel may be stretched past the ceiling, and one that comes near it stays as it is.
    """
    reach = group.reach[1].clamp(max=ceiling)
    gain = gain * (ceiling / (gain * reach).max())
    return torch.where(reach > _NEAR_CEILING * ceiling, 1.0, gain)
