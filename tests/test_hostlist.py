import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ftd.errors import FtdError
from ftd.hostlist import brief, expand, fold, pieces


@pytest.mark.parametrize(
    ("written", "names"),
    [
        ("gpu[08-10,12],cpu", "gpu08 gpu09 gpu10 gpu12 cpu"),
        ("n[9-10]", "n9 n10"),
        ("r[1-2]n[1,3].dc", "r1n1.dc r1n3.dc r2n1.dc r2n3.dc"),
        ("b a,\nb,n[1, 2]", "b a n1 n2"),
    ],
)
def test_expand(written, names):
    assert expand(written) == names.split()


@pytest.mark.parametrize(
    ("written", "problem"),
    [
        ("n[1-2", "brackets"),
        ("n1]", "brackets"),
        ("n[[1]]", "brackets"),
        ("n[]", "neither"),
        ("n[a-c]", "neither"),
        (f"n[1-{'9' * 5000}]", "neither"),
        ("n[2-1]", "backwards"),
        (" ,", "no host"),
        ("n[1-999999999999999999]", "more than 8192"),
        ("n" + "[0-9]" * 30, "more than 8192"),
        ("a[1-5000],b[1-5000]", "more than 8192"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_list_is_explained(written, problem):
    with pytest.raises(FtdError, match=problem):
        expand(written)


def test_fold_finds_the_number_that_varies():
    assert fold(expand("n10,n9,n8,login,gpu[01-03,07].dc2")) == "gpu[01-03,07].dc2,login,n[8-10]"
    assert brief([f"n{2 * index}" for index in range(500)], 12) == "n[0,2,4,6,8] and 495 more"


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.text("n-0019", min_size=1, max_size=5), min_size=1), st.integers(1, 40))
def test_folding_loses_and_invents_no_name(names, width):
    assert set(expand(fold(names))) == names
    found = [(expand(piece), count) for piece, count in pieces(names, width)]
    assert all(len(some) == count for some, count in found)
    assert sorted(name for some, _ in found for name in some) == sorted(names)
