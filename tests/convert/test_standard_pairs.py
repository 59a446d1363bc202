"""Every pair of frameworks, in the dtypes that their oldest supported releases can exchange."""

import itertools

import pytest
from support.frameworks import STANDARD, USUAL
from support.pairs import check_pair

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("source", "target"), list(itertools.product(USUAL, USUAL)), ids=str)
def test_pair(source, target):
    check_pair(source, target, among=[*STANDARD, "bfloat16"])
