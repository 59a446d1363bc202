"""Sources that speak `__array__`, `__array_interface__` or Arrow's C interface, and no DLPack."""

import types

import dlferry
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from dlferry_probe import converted
from support import programs

X = np.arange(6, dtype="i4").reshape(3, 2)
ROWS = pa.list_(pa.int32(), 2)


def speaking_only(name, source):
    return type("Source", (), {name: property(lambda _: getattr(source, name))})()


class OldArray:
    def __array__(self):
        return X


class Fresh:
    def __array__(self, dtype=None, copy=None):
        return X.copy()


def tensor_column():
    return pa.FixedShapeTensorArray.from_numpy_ndarray(X)


# Each gives the values of X, or of its first column.
SHARED = {
    "__array__": lambda: speaking_only("__array__", X),
    "__array__ of old": OldArray,
    "__array_interface__": lambda: speaking_only("__array_interface__", X),
    "an interface on the instance": lambda: type("Source", (), {})(),
    "__arrow_c_array__": lambda: speaking_only("__arrow_c_array__", pa.array(X[:, 0])),
    "__arrow_c_stream__": lambda: speaking_only("__arrow_c_stream__", pa.chunked_array([X[:, 0]])),
    "pandas": lambda: pd.Series(X[:, 0]),
    "pandas, nullable": lambda: pd.Series(X[:, 0], dtype="Int32"),
    "pandas on Arrow": lambda: pd.Series(X[:, 0], dtype="int32[pyarrow]"),
    "pandas index": lambda: pd.Index(X[:, 0]),
    "pandas frame": lambda: pd.DataFrame(X),
    "Polars": lambda: pl.Series(X[:, 0]),
    "Polars arrays": lambda: pl.Series(X),
    "xarray": lambda: xr.DataArray(X),
    "xarray variable": lambda: xr.Variable(("a", "b"), X),
    "Arrow column": lambda: pa.table({"a": X[:, 0]})["a"],
    "Arrow lists": lambda: pa.array([[None, 9], *X.tolist(), None], ROWS)[1:4],
    "Arrow column of lists": lambda: pa.chunked_array([X.tolist()], ROWS),
    "Arrow column of tensors": lambda: pa.chunked_array([tensor_column()]),
}
COPIED = {
    "a fresh __array__": Fresh,
    "pandas categories": lambda: pd.Series(X[:, 0], dtype="category"),
    "pandas frame, nullable": lambda: pd.DataFrame(X, dtype="Int32"),
    "Polars chunks": lambda: pl.concat([pl.Series(X[:1, 0]), pl.Series(X[1:, 0])], rechunk=False),
    "Polars frame": lambda: pl.DataFrame(X),
    "Arrow chunks": lambda: pa.chunked_array([X[:1, 0], X[1:, 0]]),
    "Arrow chunks of tensors": lambda: pa.chunked_array([tensor_column()[:1], tensor_column()[1:]]),
    "Arrow dictionary": lambda: pa.array(X[:, 0]).dictionary_encode(),
    "Arrow table": lambda: pa.table({"a": X[:, 0], "b": X[:, 1]}),
    "Arrow batch": lambda: pa.record_batch({"a": X[:, 0], "b": X[:, 1]}),
}


@pytest.mark.parametrize("name", SHARED | COPIED)
def test_a_source_is_converted_and_shared_if_it_allows(name):
    source = (SHARED | COPIED)[name]()
    if name == "an interface on the instance":
        source.__array_interface__ = X.__array_interface__
    result = dlferry.convert(source, "numpy")
    expected = X if result.ndim == 2 else X[:, 0]
    np.testing.assert_array_equal(result, expected, strict=True)
    for target in ("torch", "jax"):
        assert dlferry.convert({"x": source}, target)["x"].tolist() == expected.tolist()
    assert dlferry.explain(source, "numpy").copies == (name in COPIED)
    seen, address = converted.seen_as(source, "int32")
    assert seen.tolist() == converted.seen_as([source], "float64")[0][0].tolist() == result.tolist()
    assert (address == result.ctypes.data) == (name in SHARED)
    assert not np.shares_memory(dlferry.convert(source, "numpy", copy=True), result)
    if name in SHARED:
        assert np.shares_memory(dlferry.convert(source, "numpy", copy=False), result)
    else:
        with pytest.raises(BufferError, match="only as a copy"):
            dlferry.convert(source, "numpy", copy=False)


def test_an_hdf5_dataset(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"], file["swapped"], file["text"] = X, X.astype(">i4"), ["cat"]
        result = dlferry.convert(dict(file), "torch")
        assert result["x"].tolist() == result["swapped"].tolist() == X.tolist()
        assert result["text"] == file["text"]
        assert dlferry.explain(file["x"], "torch").copies


def test_a_mapping_that_is_a_file_is_never_written_to(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.arange(2.0))
    with h5py.File(tmp_path / "x.h5", "w") as group, np.load(tmp_path / "x.npz") as archive:
        group["x"] = np.arange(2.0)
        for file in (group, archive):
            with pytest.raises(TypeError, match=r"pass dict\(x\)"):
                dlferry.convert(file, "torch", dtype="f32")
            assert dlferry.convert(dict(file), "torch")["x"].tolist() == [0, 1]
            assert file["x"].dtype == "f8"


@pytest.mark.parametrize("make", [pa.array, pl.Series, lambda x: pd.Series(x, dtype="boolean")])
def test_booleans(make):
    result = dlferry.convert(make([True, False, True])[1:], "numpy")
    np.testing.assert_array_equal(result, [False, True], strict=True)


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_promoting_a_tables_columns_rounds_no_integer(make):
    assert dlferry.convert(make({"a": [2**53], "b": [0.5]}), "numpy").tolist() == [[2**53, 0.5]]
    for value in (2**53 + 1, 2**63 - 1):
        with pytest.raises(ValueError, match="column 0 has integers that float64 would round"):
            dlferry.convert(make({"a": [value], "b": [0.5]}), "numpy")


def test_lists_of_lists_and_empty_columns():
    cubes = pa.array([X.tolist()] * 2, pa.list_(ROWS, 3))
    for source in (cubes, pl.Series(cubes)):
        assert dlferry.convert(source, "torch").tolist() == [X.tolist()] * 2
        assert dlferry.convert(source[:0], "torch").shape == (0, 3, 2)
    assert dlferry.convert(pa.chunked_array([], pa.int8()), "torch", copy=False).shape == (0,)


NULLS = {
    "pandas": lambda: pd.Series([1, None], dtype="Int64"),
    "pandas floats": lambda: pd.array([1, None], dtype="Float32"),
    "pandas booleans": lambda: pd.Series([True, None], dtype="boolean"),
    "pandas on Arrow": lambda: pd.Series([1, None], dtype="float[pyarrow]"),
    "pandas categories": lambda: pd.Series([1, None], dtype="category"),
    "pandas frame": lambda: pd.DataFrame({"a": [1.0, 2], "b": pd.array([1, None])}),
    "Polars": lambda: pl.Series([1, None]),
    "Polars row": lambda: pl.Series([[1, 2], None], dtype=pl.Array(pl.Int8, 2)),
    "Polars within a row": lambda: pl.Series([[[1, None]]], dtype=pl.Array(pl.Int8, (1, 2))),
    "Polars frame": lambda: pl.DataFrame({"a": [1, 2], "b": [1.0, None]}),
    "Polars struct": lambda: pl.Series([{"a": 1.0, "b": None}, {"a": 1.0, "b": 2.0}]),
    "Polars struct within a row": lambda: rows_of_structs(None, 1.0),
    "xarray": lambda: xr.DataArray(pd.array([1, None])),
    "Arrow column": lambda: pa.chunked_array([[1], [None]], pa.int8()),
    "Arrow row": lambda: pa.array([[1, 2], None], ROWS),
    "Arrow within a row": lambda: pa.array([[1, None]], ROWS),
    "Arrow booleans": lambda: pa.array([True, None]),
    "Arrow dictionary": lambda: pa.array([1, None]).dictionary_encode(null_encoding="encode"),
    "Arrow table": lambda: pa.table({"a": [1, None]}),
    "__arrow_c_array__": lambda: speaking_only("__arrow_c_array__", pa.array([1, None])),
    "a masked __array__": lambda: type(
        "Source", (), {"__array__": lambda *_, **__: np.ma.array([1, 2], mask=[0, 1])}
    )(),
    "an interface's mask": lambda: speaking_only(
        "__array_interface__",
        types.SimpleNamespace(__array_interface__=X.__array_interface__ | {"mask": X > 0}),
    ),
}


@pytest.mark.parametrize("name", NULLS)
def test_a_null_or_a_mask_never_becomes_a_value(name):
    source = NULLS[name]()
    for call in (dlferry.convert, dlferry.explain):
        for x in (source, [source]):
            with pytest.raises((ValueError, BufferError), match="null|mask"):
                call(x, "numpy", others="keep")
    with pytest.raises((ValueError, BufferError), match="null|mask"):
        converted.seen_as(source, "float64")


def rows_of_structs(a, b):
    struct = pl.Struct({"a": pl.Int64, "b": pl.Float64})
    return pl.Series([[[{"a": a, "b": b}], [{"a": 3, "b": 4.0}]]], dtype=pl.Array(struct, (2, 1)))


def test_polars_never_rounds_an_integer():
    large = 2**53 + 1
    for dtype in (pl.Int128, pl.UInt128):
        column = pl.Series([large], dtype=dtype)
        for source in (column, column.to_frame(), column.reshape((1, 1))):
            with pytest.raises(TypeError, match=f"no tensor holds {dtype}; cast it"):
                dlferry.convert(source, "numpy")
            with pytest.raises(TypeError, match=f"no tensor holds {dtype}; cast it"):
                converted.seen_as(source, "int64")
    with pytest.raises(ValueError, match="column 0 has integers that float64 would round"):
        dlferry.convert(rows_of_structs(large, 2.0), "numpy")
    assert dlferry.convert(rows_of_structs(1, 2.0), "numpy").tolist() == [[[[1, 2]], [[3, 4]]]]


@pytest.mark.parametrize("make", [pd.Series, pl.Series, xr.DataArray, pd.DataFrame])
def test_nan_is_a_value(make):
    assert np.isnan(dlferry.convert(make([1.0, float("nan")]), "numpy")).sum() == 1


@pytest.mark.parametrize(
    "make",
    [
        pd.Series,
        pd.Categorical,
        pl.Series,
        xr.DataArray,
        lambda x: pa.chunked_array([x]),
        lambda x: pa.array(x).dictionary_encode(),
    ],
)
def test_a_column_of_text_passes_through_a_container(make):
    labels = make(["cat", None])
    assert dlferry.convert([labels, X], "torch")[0] is labels
    with pytest.raises(TypeError, match="array of numbers"):
        dlferry.convert(labels, "torch")


@pytest.mark.parametrize("make", [pa.array, pl.Series])
def test_ragged_lists_are_refused(make):
    with pytest.raises(TypeError, match="fixed-size lists|to_array"):
        dlferry.convert([make([[1], [2, 3]])], "torch")


def test_the_other_functions_take_these_sources_too():
    column, out = pl.Series([1, 2]), np.zeros(2)
    dlferry.copyto(out, column)
    assert dlferry.from_dlpack(column).tolist() == out.tolist() == [1, 2]
    assert dlferry.stack([column, pd.Series([3, 4])]).tolist() == [[1, 2], [3, 4]]
    assert dlferry.loads(dlferry.dumps({"x": column}))["x"].tolist() == [1, 2]


def test_only_a_source_that_speaks_nothing_but_arrow_needs_pyarrow():
    program = """
        import sys
        sys.modules["pyarrow"] = None
        import dlferry, polars

        class Column:
            __arrow_c_stream__ = polars.Series([1]).__arrow_c_stream__

        print(dlferry.convert(polars.Series([1]), "numpy"))
        try:
            dlferry.convert(Column(), "numpy")
        except ModuleNotFoundError as error:
            print(error)
    """
    assert programs.run(program) == "[1]\nreading a Column needs the package pyarrow; install it"
