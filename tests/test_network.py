import socket

import pytest

from ftd.errors import FtdError
from ftd.network import pick_address, split_address


@pytest.mark.parametrize(
    ("text", "address"),
    [("gpu1", ("gpu1", 7)), ("gpu1:8", ("gpu1", 8)), ("::1", ("::1", 7)), ("[::1]:8", ("::1", 8))],
)
def test_addresses_as_people_write_them(text, address):
    assert split_address(text, 7) == address


@pytest.mark.parametrize("text", ["", ":8", "gpu1:", "gpu1:http", "gpu1:70000"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(FtdError, match="not an address"):
        split_address(text, 7)


def test_ipv4_is_picked_from_a_name_that_has_both():
    v6, v4 = (socket.AF_INET6, 0, 0, "", ("::1", 0)), (socket.AF_INET, 0, 0, "", ("127.0.0.1", 0))
    assert (pick_address([v6, v4]), pick_address([v6])) == ("127.0.0.1", "::1")
