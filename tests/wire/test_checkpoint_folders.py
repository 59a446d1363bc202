"""Which files a load reads, and which a save may replace or remove."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dlferry
import numpy as np
import pytest
import safetensors.numpy
from support import programs

INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
SIZES = [None, "5GB", 16]


def weights(value, names="ab"):
    return {name: np.full(4, value, "f4") for name in names}


def value_in(path, **options):
    [value] = {x.tolist()[0] for x in dlferry.load(path, **options).values()}
    return value


def write(path, value, names="ab"):
    """Writes a file as another program would."""
    path.parent.mkdir(exist_ok=True)
    safetensors.numpy.save_file(weights(value, names), path)


def write_sharded(index, shards, value, **metadata):
    for name, shard in zip("ab", shards, strict=True):
        write(index.parent / shard, value, name)
    weight_map = dict(zip("ab", shards, strict=True))
    index.write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "names", [[f"model-{n}-of-3.safetensors" for n in (1, 2, 3)], [FIRST, SECOND]]
)
def test_files_that_only_look_like_shards_are_never_touched(tmp_path, names, size):
    for name in [*names, "model-00001-of-00002.old-abcdef.safetensors", ".dlferry-config"]:
        write(tmp_path / name, 1)
    before = contents(tmp_path)
    for value, size_now in [(2, size), (3, 16), (4, None)]:
        dlferry.save(tmp_path, weights(value), max_shard_size=size_now)
        assert value_in(tmp_path) == value
    after = contents(tmp_path)
    assert after.pop("model.safetensors") and after == before


@pytest.mark.parametrize("size", SIZES)
def test_shards_that_another_index_names_stay(tmp_path, size):
    write_sharded(tmp_path / INDEX, [FIRST, SECOND], 1)
    shutil.copy(tmp_path / INDEX, best := tmp_path / "best.safetensors.index.json")
    dlferry.save(tmp_path, weights(2), max_shard_size=size)
    assert (value_in(tmp_path), value_in(best)) == (2, 1)


@pytest.mark.parametrize("size", SIZES)
def test_an_index_leads_a_save_to_shards_of_any_name_but_not_out_of_the_folder(tmp_path, size):
    (folder := tmp_path / "model").mkdir()
    (cache := tmp_path / "cache").mkdir()
    (folder / "linked").symlink_to(cache)
    write_sharded(folder / INDEX, ["./part.safetensors", "linked/part.safetensors"], 1)
    dlferry.save(folder, weights(2), max_shard_size=size)
    assert value_in(folder) == 2 and not (folder / "part.safetensors").exists()
    assert os.listdir(cache) == ["part.safetensors"]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("path", ["", "model.safetensors"])
def test_a_link_into_a_cache_is_replaced_and_the_blob_stays(tmp_path, path, size):
    write(blob := tmp_path / "blobs/0123", 1)
    blob.chmod(0o400)
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "model.safetensors").symlink_to("../blobs/0123")
    (latest := tmp_path / "latest").symlink_to("snapshot")
    dlferry.save(latest / path, weights(2), max_shard_size=size)
    assert (value_in(snapshot), value_in(blob), latest.is_symlink()) == (2, 1, True)
    assert {stat.S_IMODE(file.lstat().st_mode) for file in snapshot.iterdir()} == {0o600}


def test_a_link_is_followed_on_request_and_a_hard_link_never(tmp_path):
    write(real := tmp_path / "run/real.safetensors", 1)
    (link := tmp_path / "model.safetensors").symlink_to(real)
    (backup := tmp_path / "backup").hardlink_to(real)
    dlferry.save(link, weights(2), follow_symlinks=True)
    assert (link.is_symlink(), value_in(real), value_in(backup)) == (True, 2, 1)
    write_sharded(tmp_path / INDEX, [FIRST, SECOND], 1)
    with pytest.raises(ValueError, match="old weights"):
        dlferry.save(link, weights(3), follow_symlinks=True)


AS_A_USER = """
import os, sys, dlferry
from dlferry import save
if os.geteuid() == 0:
    os.setuid(65534)
for size in (None, 1000, 1):
    try:
        save({folder!r}, {{"a": b"x", "b": b"y"}}, max_shard_size=size)
    except PermissionError as error:
        print(error.errno, {protected!r} in str(error))
"""


@pytest.mark.parametrize("protected", ["model.safetensors", INDEX, SECOND])
def test_a_write_protected_file_stops_a_save(protected):
    # Another user could not reach pytest's own temporary folder.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        dlferry.save(folder, weights(1), max_shard_size=16 if protected in (INDEX, SECOND) else 32)
        for file in (folder, *folder.iterdir()):
            file.chmod(0o444 if file.name == protected else 0o777)
        before = contents(folder)
        output = programs.run(AS_A_USER.format(folder=name, protected=protected))
        assert output.splitlines() == ["13 True"] * 3 and contents(folder) == before


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can save over another user's file")
def test_a_file_keeps_its_owner(tmp_path):
    write(path := tmp_path / "x", 1)
    os.chown(path, 65534, 65534)
    dlferry.save(path, weights(2))
    assert (path.stat().st_uid, path.stat().st_gid) == (65534, 65534)


ENDLESS_SAVE = """
import os, signal, sys, dlferry, numpy as np
# A save runs signal handlers, so this one halts it with its hidden files half written.
def halt(*_):
    if len([name for name in os.listdir(sys.argv[1]) if name not in before]) > 1:
        print(flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
before, save = os.listdir(sys.argv[1]), dlferry.save
signal.signal(signal.SIGALRM, halt)
signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
large = np.broadcast_to(np.zeros(1 << 20, "u1"), (4096, 1 << 20))
save(sys.argv[1], {"x": large, "y": large[1:]}, max_shard_size=eval(sys.argv[2]))
"""


@pytest.mark.parametrize("size", [None, 1])
def test_a_save_removes_the_hidden_files_of_writers_that_have_gone(tmp_path, size):
    command = [sys.executable, "-c", ENDLESS_SAVE, tmp_path, str(size)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            hidden = set(os.listdir(tmp_path))
            dlferry.save(tmp_path / "other", weights(1))
            assert hidden and set(os.listdir(tmp_path)) == hidden | {"other"}
        finally:
            writer.send_signal(signal.SIGKILL)
    dlferry.save(tmp_path / "other", weights(1))
    assert os.listdir(tmp_path) == ["other"]


def test_the_hidden_files_of_another_machine_go_once_they_are_idle(tmp_path):
    hidden = [tmp_path / f".dlferry-0123abcd-AbCd0123{end}" for end in ("", ".1")]
    for age, count in [(60, 3), (7200, 1)]:
        for file in hidden:
            file.touch()
            os.utime(file, (time.time() - age,) * 2)
        dlferry.save(tmp_path, weights(1))
        assert len(os.listdir(tmp_path)) == count


@pytest.mark.parametrize("path", ["", "model.safetensors"])
def test_one_file_replaces_the_index_and_the_shards(tmp_path, path):
    write_sharded(tmp_path / INDEX, [FIRST, SECOND], 1)
    dlferry.save(tmp_path / path, weights(2))
    assert (os.listdir(tmp_path), value_in(tmp_path)) == (["model.safetensors"], 2)


@pytest.mark.parametrize("size", SIZES)
def test_a_whole_file_beside_an_index_is_an_error_until_a_save_replaces_both(tmp_path, size):
    write(tmp_path / "model.safetensors", 1)
    write_sharded(tmp_path / INDEX, [FIRST, SECOND], 2)
    with pytest.raises(ValueError, match=f'both "model.safetensors" and "{INDEX}"'):
        dlferry.load(tmp_path)
    assert (value_in(tmp_path / "model.safetensors"), value_in(tmp_path / INDEX)) == (1, 2)
    dlferry.save(tmp_path, weights(3), max_shard_size=size)
    assert (value_in(tmp_path), len(os.listdir(tmp_path))) == (3, 3 if size == 16 else 1)


@pytest.mark.parametrize("size", SIZES)
def test_an_index_may_name_the_whole_file(tmp_path, size):
    write(tmp_path / "model.safetensors", 1)
    weight_map = dict.fromkeys("ab", "model.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert value_in(tmp_path) == 1
    dlferry.save(tmp_path, weights(2), max_shard_size=size)
    assert (value_in(tmp_path), len(os.listdir(tmp_path))) == (2, 3 if size == 16 else 1)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("was_sharded", [False, True])
@pytest.mark.parametrize("name", ["diffusion_pytorch_model", "adapter_model", "consolidated"])
def test_a_save_to_a_folder_replaces_what_a_load_reads(tmp_path, name, was_sharded, size):
    if was_sharded:
        shards = ["one.safetensors", "two.safetensors"]
        write_sharded(tmp_path / f"{name}.safetensors.index.json", shards, 1)
    else:
        write(tmp_path / f"{name}.safetensors", 1)
    assert value_in(tmp_path) == 1
    dlferry.save(tmp_path, weights(2), max_shard_size=size)
    assert value_in(tmp_path) == value_in(tmp_path / f"{name}.safetensors") == 2
    assert all(file.startswith(name) for file in os.listdir(tmp_path))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["ema", "llama-3.1", "model.fp16"])
def test_a_save_to_a_folder_spares_a_lone_file_of_another_name(tmp_path, name, size):
    write(other := tmp_path / f"{name}.safetensors", 1)
    assert value_in(tmp_path) == 1
    dlferry.save(tmp_path, weights(2), max_shard_size=size)
    assert (value_in(tmp_path), value_in(other)) == (2, 1)


SPELLINGS = {
    "model.safetensors.index.fp16.json": "model.fp16-0000{}-of-00002.safetensors",
    "model.fp16.safetensors.index.json": "model.fp16-0000{}-of-00002.safetensors",
    "model.safetensors.fp16.index.json": "model-0000{}-of-00002.fp16.safetensors",
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("index", SPELLINGS)
def test_a_variant_is_read_and_replaced_beside_the_plain_checkpoint(tmp_path, index, size):
    write_sharded(tmp_path / INDEX, [FIRST, SECOND], 1)
    plain = contents(tmp_path)
    write_sharded(tmp_path / index, [SPELLINGS[index].format(n) for n in (1, 2)], 2)
    assert (value_in(tmp_path), value_in(tmp_path, variant="fp16")) == (1, 2)
    assert value_in(tmp_path / index) == value_in(tmp_path / "model.fp16.safetensors") == 2

    dlferry.save(tmp_path, weights(3), max_shard_size=size, variant="fp16")
    sharded = {f"model.fp16-0000{n}-of-00002.safetensors" for n in (1, 2)}
    sharded.add("model.safetensors.index.fp16.json")
    new = sharded if size == 16 else {"model.fp16.safetensors"}
    assert set(os.listdir(tmp_path)) == plain.keys() | new
    assert plain.items() <= contents(tmp_path).items()
    dlferry.save(tmp_path, weights(4), max_shard_size=size)
    assert (value_in(tmp_path), value_in(tmp_path, variant="fp16")) == (4, 3)


@pytest.mark.parametrize("path", ["model.fp16.safetensors", "model.safetensors.index.fp16.json"])
def test_a_path_can_name_a_variant(tmp_path, path):
    dlferry.save(tmp_path / path, weights(1), max_shard_size=16)
    assert (tmp_path / "model.safetensors.index.fp16.json").is_file()
    assert (value_in(tmp_path, variant="fp16"), len(os.listdir(tmp_path))) == (1, 3)


def test_a_variant_takes_the_name_of_the_folders_model(tmp_path):
    write(tmp_path / "diffusion_pytorch_model.safetensors", 1)
    dlferry.save(tmp_path, weights(2), variant="non_ema")
    assert value_in(tmp_path / "diffusion_pytorch_model.non_ema.safetensors") == 2
    with pytest.raises(FileNotFoundError, match='no variant "fp16".*non_ema'):
        dlferry.load(tmp_path, variant="fp16")
    file = tmp_path / "diffusion_pytorch_model.safetensors"
    for call in (dlferry.load, lambda path, **options: dlferry.save(path, {}, **options)):
        with pytest.raises(ValueError, match="needs a folder"):
            call(file, variant="fp16")
        with pytest.raises(ValueError, match="expected a variant"):
            call(tmp_path, variant="../up")


OTHER_MODELS = [
    *("pytorch_model.bin", "adapter_model.bin", "model.bin", "model.pt", "model.ckpt"),
    *("model.gguf", "consolidated.00.pth", "model-00001-of-00002.bin", f"{FIRST}.part"),
]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([FIRST, SECOND], 'shards of "model" but no index'),
        (["llama-00002-of-00002.safetensors"], 'shards of "llama" but no index'),
        (["model-00001-of-00002.fp16.safetensors"], "model.fp16"),
        (["model.fp16.safetensors"], "model.fp16"),
        *(([name], name) for name in OTHER_MODELS),
    ],
)
def test_an_extra_file_never_passes_for_the_model(tmp_path, files, cause):
    for name in [*files, "value_head.safetensors"]:
        write(tmp_path / name, 1)
    with pytest.raises(ValueError, match=cause):
        dlferry.load(tmp_path)
    before = contents(tmp_path)
    dlferry.save(tmp_path, weights(2))
    assert value_in(tmp_path) == 2 and before.items() < contents(tmp_path).items()


@pytest.mark.parametrize("mark", "-_.")
def test_a_lone_shard_never_passes_for_the_model(tmp_path, mark):
    write(tmp_path / f"model{mark}00001-of-00002.safetensors", 1)
    with pytest.raises(ValueError, match='shards of "model" but no index'):
        dlferry.load(tmp_path)


@pytest.mark.parametrize("name", ["adapter_model", "model-v2", "weights.v2", "resnet"])
def test_a_trainers_files_and_a_twin_do_not_hide_the_model(tmp_path, name):
    write(tmp_path / f"{name}.safetensors", 1)
    others = ["optimizer.pt", "training_args.bin", "scheduler.pt", "rng_state.pth", "model.py"]
    for other in [*others, f"{name}.bin"]:
        (tmp_path / other).touch()
    assert value_in(tmp_path) == 1


def test_the_path_of_a_shard_gives_its_flat_tensors(tmp_path):
    dlferry.save(tmp_path, {"model": weights(1)}, max_shard_size=16)
    assert dlferry.load(tmp_path / FIRST, with_metadata=True)[1] == {}
    assert [list(dlferry.load(tmp_path / it)) for it in (FIRST, SECOND)] == [
        ["model.a"],
        ["model.b"],
    ]
    with pytest.raises(ValueError, match="one shard of several"):
        dlferry.load((tmp_path / FIRST).rename(tmp_path / "renamed.safetensors"))
    dlferry.save(whole := tmp_path / "fold-1-of-3.safetensors", {"model": weights(1), "epoch": 7})
    assert dlferry.load(whole)["epoch"] == 7


def test_a_link_to_the_index_keeps_no_old_shards(tmp_path):
    (latest := tmp_path / "latest.safetensors.index.json").symlink_to(INDEX)
    for value in range(3):
        dlferry.save(tmp_path, weights(value), max_shard_size=16)
        assert value_in(latest) == value
        assert set(os.listdir(tmp_path)) == {latest.name, INDEX, FIRST, SECOND}


def test_an_index_that_is_a_link_leaves_its_target_whole(tmp_path):
    write_sharded(best := tmp_path / "best.safetensors.index.json", [FIRST, SECOND], 1)
    (tmp_path / INDEX).symlink_to(best)
    dlferry.save(tmp_path, weights(2), max_shard_size=16)
    assert (value_in(tmp_path), value_in(best)) == (2, 1)


def test_an_unreadable_index_is_named():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        dlferry.save(folder, weights(1), max_shard_size=16)
        for file in (folder, *folder.iterdir()):
            file.chmod(0o777)
        (other := folder / "other.safetensors.index.json").touch(0)
        output = programs.run(AS_A_USER.format(folder=name, protected=other.name))
        assert output.splitlines() == ["13 True"] * 3 and value_in(folder) == 1


def test_the_metadata_of_an_index_is_returned(tmp_path):
    write_sharded(tmp_path / INDEX, [FIRST, SECOND], 1, total_size=32, step="7", counts={"a": 4})
    assert dlferry.load(tmp_path, with_metadata=True)[1] == {"step": "7", "counts": '{"a":4}'}
