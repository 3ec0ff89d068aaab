"""Why a step stays float, for the code that acts on it."""

import enum


class Reason(enum.StrEnum):
    OVERRIDE = "override"
    NO_KERNEL = "no_kernel"
    BEYOND_LIMIT = "beyond_limit"
    FLOAT_INPUT = "float_input"
    FLOAT_STRETCH = "float_stretch"
    BESIDE_SENSITIVE = "beside_sensitive"
    OTHER = "other"

    def sentence(self, detail: str = "") -> str:
        return _SENTENCES[self].format(detail)

    @property
    def is_the_targets(self) -> bool:
        return self in (Reason.NO_KERNEL, Reason.BEYOND_LIMIT)


_SENTENCES = {
    Reason.OVERRIDE: "the override {}",
    Reason.NO_KERNEL: "the target has no integer {}",
    Reason.BEYOND_LIMIT: "the target's {}",
    Reason.FLOAT_INPUT: "its input is float",
    Reason.FLOAT_STRETCH: "it is in a float stretch",
    Reason.BESIDE_SENSITIVE: "next to a softmax, layer norm or mask",
    Reason.OTHER: "{}",
}
