import gc

import pytest

from ftd.cli.common.start_up import lasting_imports


def test_what_follows_the_imports_is_collected_even_if_one_failed():
    with pytest.raises(ImportError), lasting_imports():
        lasting = [[]]
        assert not gc.isenabled()
        raise ImportError
    later = [[]]
    seen = {*map(id, gc.get_objects())}
    assert gc.isenabled() and id(later) in seen and id(lasting) not in seen
