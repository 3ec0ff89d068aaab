import torch
from hypothesis import given
from hypothesis import strategies as st

from bittrue.ir.layout import NHWC, Laid


@given(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=5), st.randoms())
def test_an_order_after_a_reshape_stores_the_same_numbers(shape, random):
    x, order = torch.arange(torch.Size(shape).numel()).view(shape), list(range(len(shape)))
    random.shuffle(order)
    new, left = [], x.numel()
    while left > 1 or not new:
        new.append(random.choice([n for n in range(1, 13) if left % n == 0]))
        left //= new[-1]
    found = Laid(tuple(shape), tuple(order)).order_as(new)
    assert Laid(tuple(shape), Laid(tuple(shape), tuple(order)).order_for(new)).order_as(new)
    assert found is not None or order != sorted(order)
    if found is not None:
        assert torch.equal(x.view(new).permute(found).flatten(), x.permute(order).flatten())


def test_images_stay_channels_last():
    image = Laid((1, 8, 5, 7), NHWC)
    assert image.order_as((1, 8, 35)) == (0, 2, 1) and image.order_as((1, 280)) is None
    assert Laid((1, 8, 35), (0, 2, 1)).order_as((1, 8, 1, 35)) == NHWC
