"""Leaves the slow files out of a run, unless the command line names them."""


def pytest_ignore_collect(collection_path):
    # Deselecting by marker would import the file first, and most slow files import packages that
    # only their own environment has.
    if collection_path.name.startswith("test_") and collection_path.suffix == ".py":
        return "\npytestmark = pytest.mark.slow\n" in collection_path.read_text("utf-8") or None
    return None
