"""Results for JAX can be used with the arrays around them, whichever devices those are on."""

import textwrap

from support import programs

PRELUDE = """
    import os
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax, jax.numpy as jnp, ml_dtypes, numpy as np
    import dlferry, dlferry_example as ex
    first, second = jax.devices()
    mesh = jax.sharding.Mesh(np.array([first, second]), "x")
    spread = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    sharded = jax.device_put(jnp.ones(4), spread)
    x = jax.device_put(jnp.ones(4), second)
    host = ex.ones(4)
"""


def check(body):
    assert programs.run(textwrap.dedent(PRELUDE) + textwrap.dedent(body) + "print('ok')") == "ok"


def test_a_result_is_on_its_examples_device():
    check("""
        for result in [
            ex.add(x, x),
            dlferry.convert(host, x),
            dlferry.convert(host[::-1], x, dtype="bfloat16"),
            dlferry.convert(np.ones(4, ml_dtypes.int4), x).astype("float32"),
            dlferry.convert(x, "jax", dtype="float16"),
            dlferry.convert(x, "jax", copy=True),
            dlferry.convert(jax.device_put(x, first), x),
        ]:
            assert result.devices() == (result + x).devices() == (result + 1).devices() == {second}
        assert dlferry.convert(host, x, copy=False).unsafe_buffer_pointer() == host.data_ptr
        assert dlferry.convert(x, x) is dlferry.convert(x, "jax") is x
    """)


def test_any_other_result_follows_its_operands():
    check("""
        for result in [
            dlferry.convert(host, "jax"),
            dlferry.convert(host, sharded),
            dlferry.convert(x, sharded),
            dlferry.convert(np.ones(4, ml_dtypes.int4), "jax").astype("float32"),
            ex.add(jnp.ones(4), jnp.zeros(4)),
        ]:
            assert (result + sharded).tolist() == (result + x).tolist() == [2] * 4
        assert dlferry.convert(host, "jax", copy=False).unsafe_buffer_pointer() == host.data_ptr
        assert jax.jit(lambda y: y + dlferry.convert(host, y))(x).tolist() == [2] * 4
    """)


def test_a_transposed_tensor_is_copied_only_if_it_must_follow_its_operands():
    check("""
        matrix = dlferry.from_dlpack(np.arange(8).reshape(4, 2)).astype("float32").permute((1, 0))
        expected = [[1, 3, 5, 7], [2, 4, 6, 8]]
        assert (dlferry.convert(matrix, "jax") + sharded).tolist() == expected
        assert dlferry.explain(matrix, "jax").copies
        if jax.__version_info__ >= (0, 10):
            for shared in [dlferry.convert(matrix, to, copy=False) for to in (x, "jax")]:
                assert shared.unsafe_buffer_pointer() == matrix.data_ptr
                assert (shared + 1).tolist() == expected
    """)


def test_the_default_device_is_followed():
    check("""
        with jax.default_device(second):
            results = [dlferry.convert(host, "jax", copy=False), ex.add(jnp.ones(4), jnp.ones(4))]
        assert [result.devices() for result in results] == [{second}] * 2
        assert results[0].unsafe_buffer_pointer() == host.data_ptr
    """)


def test_a_sharded_array_is_gathered():
    check("""
        import pytest
        from dlferry_probe import converted
        assert converted.seen_as(sharded, "int32")[0].tolist() == [1] * 4
        everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
        for sharding in (spread, everywhere):
            for dtype in ("float32", "bfloat16", "int4"):
                y = jax.device_put(jnp.arange(4).astype(dtype), sharding)
                assert dlferry.convert(y, "jax") is y
                assert dlferry.convert({"y": y}, jnp, contiguous=True, narrow=True)["y"] is y
                assert not dlferry.explain(y, "jax").copies
                assert "several devices" in dlferry.explain(y, "numpy").reason
                for to in ("numpy", "jax"):
                    assert dlferry.convert(y, to, copy=True).tolist() == [0, 1, 2, 3]
                assert dlferry.convert(y, "torch", dtype="f64").tolist() == [0, 1, 2, 3]
                dlferry.convert(y, "numpy")[:] = 0
                assert y.tolist() == [0, 1, 2, 3]
                with pytest.raises(BufferError, match="several devices"):
                    dlferry.convert(y, "numpy", copy=False)
        assert dlferry.loads(dlferry.dumps({"y": sharded}))["y"].tolist() == [1] * 4
        with pytest.raises(BufferError, match=r"pass numpy.asarray"):
            ex.total(sharded)
        assert ex.total(np.asarray(sharded)) == 4
    """)
