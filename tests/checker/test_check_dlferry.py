"""dlferry passes its own checker, alone and between real frameworks."""

from support.checker import check, having, matrix


def test_dlferry():
    results = check("dlferry")
    assert not having(results, "violation")
    assert having(results, None, "failure") == set(results)
    assert {case for case in results if "malformed" in case} <= having(results, "pass")


def test_dlferry_is_never_wrong_and_refuses_nothing_that_works_without_it():
    outcomes = matrix("numpy", "torch", "jax", "pyarrow")
    for (*pair, route), outcome in outcomes.items():
        if route == "dlferry":
            works = outcomes[*pair, "direct"] in ("shared", "copied")
            assert outcome in ("shared", "copied") or (outcome == "refused" and not works), pair
