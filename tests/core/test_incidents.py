from typing import get_args

import msgspec

from ftd.core.incidents import CAUSE_KINDS, describe
from ftd.protocol.records import Cause, KnownCause


def test_every_kind_of_cause_has_a_sentence():
    assert set(CAUSE_KINDS) == set(get_args(KnownCause))


def test_a_kind_from_a_newer_release_decodes_and_is_shown_by_its_name():
    cause = msgspec.json.decode('{"kind": "flooded", "host": "a", "detail": "rain"}', type=Cause)
    assert describe([cause]) == "host a flooded: rain"
