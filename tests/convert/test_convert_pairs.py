"""Every pair of frameworks, for every dtype and layout: values and addresses."""

import pytest
from support.frameworks import USUAL
from support.pairs import check_pair


@pytest.mark.parametrize("target", USUAL, ids=str)
@pytest.mark.parametrize("source", USUAL, ids=str)
def test_pair(source, target):
    check_pair(source, target)
