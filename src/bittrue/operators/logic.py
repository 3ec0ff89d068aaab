"""Casts and selection: what masks are made of."""

from bittrue.operators.base import Operator


class Cast(Operator):
    names = ("to",)
    elementwise = True


class Where(Operator):
    names = ("where", "masked_fill")
    elementwise = True
    masks = True
