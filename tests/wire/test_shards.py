"""Sharded checkpoints: their layout, their index, and saves that do not finish."""

import errno
import json
import os
import stat
import subprocess
import sys
import threading
from pathlib import Path

import dlferry
import numpy as np
import pytest
import safetensors.numpy

INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


def weights(value=1, names="cab"):
    return {name: np.full(4, value, "f4") for name in names}


def values(path):
    return {name: x.tolist()[0] for name, x in dlferry.load(path).items()}


@pytest.fixture
def folder(tmp_path):
    dlferry.save(tmp_path / "model", weights(), {"format": "pt"}, max_shard_size=32)
    return tmp_path / "model"


def test_the_layout_is_hugging_faces(folder):
    assert sorted(os.listdir(folder)) == [FIRST, SECOND, INDEX]
    assert json.loads((folder / INDEX).read_text()) == {
        "metadata": {"total_size": 48},
        "weight_map": {"c": FIRST, "a": FIRST, "b": SECOND},
    }
    for shard, names in [(FIRST, ["a", "c"]), (SECOND, ["b"])]:
        with safetensors.safe_open(folder / shard, "np") as file:
            assert (sorted(file.keys()), file.metadata()) == (names, {"format": "pt"})
    for path in (folder, folder / INDEX, folder / "model.safetensors"):
        tensors, metadata = dlferry.load(path, with_metadata=True)
        assert (list(tensors), metadata) == (["c", "a", "b"], {"format": "pt"})


@pytest.mark.parametrize(
    ("path", "size", "files"),
    [
        (".", "1KB", ["model.safetensors"]),
        ("w.safetensors", 4.8e1, ["w.safetensors"]),
        ("w.safetensors.index.json", "1 GiB", ["w-00001-of-00001.safetensors"]),
        ("w.safetensors", "0.04kb", [f"w-0000{n}-of-00002.safetensors" for n in (1, 2)]),
        (".", np.int64(1), [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]),
    ],
)
def test_paths_and_sizes(tmp_path, path, size, files):
    dlferry.save(tmp_path / path, weights(), max_shard_size=size)
    assert sorted(file.name for file in tmp_path.glob("*.safetensors")) == files
    assert values(tmp_path / path) == values(tmp_path) == dict.fromkeys("cab", 1)


def test_the_size_is_that_after_the_cast(tmp_path):
    dlferry.save(tmp_path, weights(), dtype="f16", max_shard_size=24)
    assert os.listdir(tmp_path) == ["model.safetensors"]


@pytest.mark.parametrize("size", [0, -1, float("nan"), "", "5 parsecs", "1e9", "0GB"])
def test_a_bad_size(tmp_path, size):
    with pytest.raises(ValueError, match='"500MB"'):
        dlferry.save(tmp_path, {}, max_shard_size=size)


def test_a_path_that_cannot_take_shards(tmp_path):
    (tmp_path / "model.bin").touch()
    with pytest.raises(ValueError, match="a folder, or a name"):
        dlferry.save(tmp_path / "model.bin", {}, max_shard_size=1)


def test_a_save_leaves_nothing_of_the_old_checkpoint_and_all_else(folder):
    others = ["config.json", "other-00001-of-00002.safetensors"]
    for name in others:
        (folder / name).touch()
    (folder / INDEX).chmod(0o600)
    old = dlferry.load(folder)
    for value, size, count in [(2, 32, 3), (3, 16, 4), (4, 48, 1), (5, 32, 3)]:
        dlferry.save(folder, weights(value), max_shard_size=size)
        assert values(folder) == dict.fromkeys("cab", value)
        ours = [file for file in folder.iterdir() if file.name not in others]
        assert (len(ours), len(os.listdir(folder))) == (count, count + len(others))
        assert value > 3 or {stat.S_IMODE(file.stat().st_mode) for file in ours} == {0o600}
    assert old["b"].tolist() == [1] * 4


def test_shards_that_link_into_a_cache_are_read_and_never_written_through(folder, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in folder.iterdir():
        (snapshot / file.name).symlink_to(f"../model/{file.name}")
    assert values(snapshot)["a"] == 1
    dlferry.save(snapshot, weights(2), max_shard_size=32)
    assert (values(snapshot)["a"], values(folder)["a"], len(os.listdir(snapshot))) == (2, 1, 3)


def test_which_checkpoint_a_folder_stands_for(folder):
    dlferry.save(folder / "adapter.safetensors", weights(2))
    (folder / "._adapter.safetensors").touch()
    assert values(folder)["a"] == 1
    dlferry.save(folder / "model.safetensors", weights(3))
    assert (values(folder)["a"], values(folder / INDEX)["a"]) == (3, 3)
    (folder / "model.safetensors").rename(folder / "ema.safetensors")
    with pytest.raises(ValueError, match='"adapter", "ema".*the path of one'):
        dlferry.load(folder)
    (folder / "ema.safetensors").unlink()
    assert values(folder)["a"] == 2
    (folder / "adapter.safetensors").unlink()
    with pytest.raises(IsADirectoryError, match="no whole"):
        dlferry.load(folder)


@pytest.mark.parametrize(
    "variant",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n").replace("  ", "\t"),
        lambda text: "\n" * 20 + text + "\n\n",
        lambda text: json.dumps(json.loads(text), separators=(",", ":")),
        lambda text: json.dumps({"weight_map": json.loads(text)["weight_map"], "note": [None]}),
        lambda text: text.replace("48", '"48", "total_parameters": 1.2e1'),
        lambda text: text.replace('"a": "model', '"\\u0061": ".\\/model'),
        lambda text: text.replace(f'"a": "{FIRST}",', ""),
    ],
)
def test_an_index_as_people_save_it(folder, variant):
    (folder / INDEX).write_bytes(variant((folder / INDEX).read_text()).encode())
    assert values(folder) == dict.fromkeys("cab", 1)
    dlferry.save(folder, weights(2), max_shard_size=32)
    assert (values(folder), len(os.listdir(folder))) == (dict.fromkeys("cab", 2), 3)


def index_of(*pairs):
    members = ", ".join(f'"{name}": "{shard}"' for name, shard in pairs)
    return f'{{"weight_map": {{{members}}}}}'.encode()


BAD_INDICES = {
    '"gone.safetensors", which is missing': index_of(("a", FIRST), ("b", "gone.safetensors")),
    "outside its folder": index_of(("a", f"../model/{FIRST}")),
    '"/model.safetensors", which is outside': index_of(("a", "/model.safetensors")),
    'the tensor "a" twice': index_of(("a", FIRST), ("a", FIRST)),
    '"b" twice': index_of(("b", FIRST), ("b", SECOND)),
    '"b" is stored twice, in "copy" and': index_of(("c", "copy"), ("b", SECOND)),
    "leaves out the shard .model-00002": index_of(("a", FIRST), ("c", FIRST)),
    '"b" in "model-00001.*no such tensor': index_of(("b", FIRST)),
    "no regular file": index_of(("a", ".")),
    'the shard "pointer".*Git LFS': index_of(("a", "pointer")),
    "missing field `weight_map`": b'{"architectures": ["GPT2"]}',
    "expected a string at line 1": b'{"weight_map": {"a": 1}}',
    "invalid index of shards: EOF": index_of(("a", FIRST))[:-1],
    "invalid index": b"",
    "save it as UTF-8": index_of(("a", FIRST)).decode().encode("utf-16"),
}


@pytest.mark.parametrize("cause", BAD_INDICES)
def test_a_bad_index_is_named(folder, cause):
    dlferry.save(folder / "copy", weights(names="bc"))
    (folder / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    (folder / INDEX).write_bytes(BAD_INDICES[cause])
    with pytest.raises(ValueError, match=f"{INDEX}: .*{cause}"):
        dlferry.load(folder)
    dlferry.save(folder, weights(2), max_shard_size=32)
    assert values(folder)["b"] == 2


def test_what_a_file_is_does_not_depend_on_its_name(folder):
    (folder / INDEX).rename(folder / "index")
    (folder / SECOND).with_name("tensors.json").write_bytes((folder / SECOND).read_bytes())
    assert (len(values(folder / "index")), list(values(folder / "tensors.json"))) == (3, ["b"])
    with pytest.raises(ValueError, match="pass its path to load"):
        dlferry.loads((folder / "index").read_bytes())


@pytest.mark.parametrize("sizes", [(32, 32), (None, 32), (16, None, 32)])
def test_readers_and_writers_at_once_never_mix_two_checkpoints(folder, sizes):
    def keep_saving(value):
        for size in sizes * 15:
            dlferry.save(folder, weights(value), max_shard_size=size)

    writers = [threading.Thread(target=keep_saving, args=(value,)) for value in (2, 3)]
    for writer in writers:
        writer.start()
    seen = set()
    while any(writer.is_alive() for writer in writers):
        seen.add(tuple(values(folder).values()))
    assert seen and seen <= {(value,) * 3 for value in (1, 2, 3)}
    assert sorted(os.listdir(folder)) == [FIRST, SECOND, INDEX]


# Tries a fault at each step in turn, and prints how each save ended and what then loads.
FAULTY_SAVES = """
import ctypes, glob, itertools, os, sys, dlferry
folder, old_size, new_size, kills, has_links = sys.argv[1], *map(int, sys.argv[2:])
setting = lambda name: ctypes.c_int.in_dll(ctypes.CDLL(None), name)
setting("kills").value, setting("has_links").value = kills, has_links
weights = lambda value: {name: bytes([value] * 16) for name in "abc"}
for step in itertools.count():
    dlferry.save(folder, weights(1), max_shard_size=old_size)
    if not os.fork():
        setting("steps_left").value = step
        try:
            dlferry.save(folder, weights(2), max_shard_size=new_size)
        except OSError:
            os._exit(1)
        os._exit(0 if setting("steps_left").value < 0 else 2)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    ending = {0: "saved", 1: "failed", 2: "done", -9: "killed"}[status]
    print(ending + ":" + "".join(str(x[0]) for x in dlferry.load(folder).values()))
    # A save of another file tidies up too, and must leave the checkpoint as it is.
    before = dlferry.load(folder)
    dlferry.save(folder + "/other", {})
    os.remove(folder + "/other")
    assert dlferry.load(folder) == before and not glob.glob(folder + "/.dlferry*")
    if ending == "done":
        break
"""


@pytest.fixture(scope="module")
def run_with_faults(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("only Linux preloads a library so")
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    source = Path(__file__).parents[1] / "support/faults.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    environment = os.environ | {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}"}
    return lambda program, *arguments: subprocess.check_output(
        [sys.executable, "-c", program, *map(str, arguments)], env=environment, text=True
    )


@pytest.mark.parametrize("kills", [0, 1])
@pytest.mark.parametrize(
    ("old_size", "new_size", "has_links"),
    [(32, 32, 1), (32, 32, 0), (16, 32, 1), (48, 32, 1), (32, 48, 1)],
)
def test_a_fault_at_any_step_leaves_a_whole_checkpoint(
    tmp_path, run_with_faults, old_size, new_size, kills, has_links
):
    output = run_with_faults(FAULTY_SAVES, tmp_path, old_size, new_size, kills, has_links)
    # A kill after the switch leaves the new checkpoint, and a failure to tidy up is no failure.
    expected = {"killed:111", "killed:222"} if kills else {"failed:111", "saved:222"}
    assert set(output.split()) == {*expected, "done:222"}
    # The last save has cleared up after all the others.
    assert len(os.listdir(tmp_path)) == {32: 3, 48: 1}[new_size]


FAILING_DISK = """
import ctypes, sys, dlferry
ctypes.c_int.in_dll(ctypes.CDLL(None), "syncs_early").value = 0
try:
    dlferry.save(sys.argv[1], {"x": bytes(10 << 20)}, max_shard_size=1)
except OSError as error:
    print(error.errno)
"""


def test_a_disk_that_fails_while_the_file_is_written_fails_the_save(folder, run_with_faults):
    assert int(run_with_faults(FAILING_DISK, folder)) == errno.EIO
    assert (values(folder)["a"], sorted(os.listdir(folder))) == (1, [FIRST, SECOND, INDEX])
