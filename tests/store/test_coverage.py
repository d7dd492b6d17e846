from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from ftd.store.coverage import covers


@st.composite
def shapes_with_boxes(draw):
    shape = tuple(draw(st.lists(st.integers(1, 4), max_size=3)))
    spans = [
        st.just((0, size)) | st.tuples(st.integers(0, size), st.integers(0, size)).map(sorted)
        for size in shape
    ]
    boxes = draw(st.lists(st.tuples(*(span.map(tuple) for span in spans)), max_size=8))
    return shape, boxes


@settings(max_examples=300, deadline=None)
@given(shapes_with_boxes())
def test_the_sweep_agrees_with_counting_cells(case):
    shape, boxes = case
    held = {cell for box in boxes for cell in product(*(range(*span) for span in box))}
    assert covers(boxes, shape) == (held == set(product(*map(range, shape))))
