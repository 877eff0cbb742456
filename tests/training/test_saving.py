"""`save` and `load`."""

import json
import os
import pickle
import struct

import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_equal, assert_state, is_native, on, random, state

import xpgrad as xg
from xpgrad import nn, xp

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    return model


def forged(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


@pytest.mark.parametrize("name", [*DTYPES.split(), "complex64", "complex128"])
def test_every_dtype_and_layout_comes_back_to_the_bit(path, name):
    dtype = np.dtype(getattr(xp, name))
    bits = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, 12 * dtype.itemsize)
    x = bits.astype(np.uint8).view(dtype).reshape(3, 4)
    tree = {"x": x, "T": x.T, "strided": x[::-1, ::2], "0-d": x[0, 0, ...], "empty": x[:0]}
    tree["broadcast"] = np.broadcast_to(x[0], (2, 4))
    xg.save(path, tree)
    for loaded in (xg.load(path), xg.load(path, like=tree)):
        assert list(loaded) == list(tree)
        for key, array in loaded.items():
            assert (array.dtype, array.shape) == (dtype, tree[key].shape)
            assert array.tobytes() == tree[key].tobytes() and array.flags.writeable


def test_like_gives_a_filled_copy_with_its_devices_dtypes_and_ties(path, device):
    source, like = xg.to_device(tied(), device), xg.to_device(xg.astype(tied(), xp.float64), device)
    before = state(like)
    xg.save(path, source)
    assert sorted(safetensors.numpy.load_file(path)) == ["0.bias", "0.weight"]
    assert list(xg.load(path)) == ["0.weight", "0.bias", "1.weight"]
    loaded = xg.load(path, like=like)
    assert loaded[0].weight is loaded[1].weight is not like[0].weight
    assert xg.device_of(loaded) == device
    assert_state(loaded, state(xg.astype(source, xp.float64)))
    assert_state(like, before)


def test_numbers_keys_and_bare_arrays_keep_their_kinds(path, device):
    numbers = (3, -0.1, True, 2 - 1j, np.float32(0.1), 2**64 - 1)
    xg.save(path, [numbers, xg.random.key(7), on(device, [1, 2]), "text"])
    like = [(0, 0.0, False, 0j, np.float32(0), 0), xg.random.key(0), on(device, [0, 0]), "other"]
    loaded, key, array, text = xg.load(path, like=like)
    assert loaded == numbers and list(map(type, loaded)) == list(map(type, numbers))
    assert (repr(key), text) == (repr(xg.random.key(7)), "other")
    assert is_native(array, device)
    xg.save(path, array)
    assert_equal(xg.load(path, like=like[2]), [1, 2])


def test_odd_names_stay_apart(path):
    names = ["a.b", "a", "", ".", 'q"\\\n{}', "é", "e\u0301", "\0", "../x", "xpgrad.format"]
    xg.save(path, {name: np.array(n) for n, name in enumerate(names)})
    assert list(xg.load(path).items()) == [(name, n) for n, name in enumerate(names)]


@pytest.mark.parametrize(
    ("tree", "error", "words"),
    [
        ({"a.b": 1, "a": {"b": 2}}, ValueError, "Two different leaves"),
        ({1: 1.0, "1": 2.0}, ValueError, "Two different leaves"),
        ({"__metadata__": 1}, ValueError, "cannot hold the name"),
        ({"\ud800": 1}, ValueError, "cannot hold the name"),
        ({"n": 2**64}, ValueError, "'n' cannot be saved.*64 bits"),
        ({"text": np.array(["a"])}, TypeError, "no dtype"),
        ("model", TypeError, "no arrays"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(path, tree, error, words):
    with pytest.raises(error, match=words):
        xg.save(path, tree)
    assert not os.listdir(path.parent)


def test_bad_paths(path):
    with pytest.raises(TypeError, match=r"xg\.save\(path, tree\)"):
        xg.save(tied(), path)
    with pytest.raises(FileNotFoundError):
        xg.load(path)
    with pytest.raises(FileNotFoundError):
        xg.save(path / "file", tied())
    with pytest.raises(IsADirectoryError):
        xg.save(path.parent, tied())


def test_a_failure_while_overwriting_leaves_the_old_file(path, monkeypatch):
    def full_disk(tensors, name, metadata):
        with open(name, "wb") as file:
            file.write(b"half")
        raise safetensors.SafetensorError("No space left on device")

    xg.save(path, {"n": 1})
    monkeypatch.setattr(safetensors.numpy, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        xg.save(path, {"n": 2})
    assert (xg.load(path), os.listdir(path.parent)) == ({"n": 1}, [path.name])


@pytest.mark.skipif(os.name != "posix", reason="Modes and links are POSIX's.")
def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode_and_links(path):
    outer = os.umask(0o027)
    try:
        xg.save(path, {"n": 1})
    finally:
        os.umask(outer)
    assert path.stat().st_mode & 0o777 == 0o640
    path.chmod(0o604)
    (link := path.with_name("latest")).symlink_to(path)
    xg.save(link, {"n": 2})
    assert (path.stat().st_mode & 0o777, link.is_symlink(), xg.load(path)) == (
        0o604,
        True,
        {"n": 2},
    )


def test_a_umask_that_would_shut_a_folder_does_not_stop_a_save(path):
    outer = os.umask(0o177)
    try:
        xg.save(path, {"n": 1})
    finally:
        os.umask(outer)
    mode = 0o666 if os.name == "nt" else 0o600  # Windows has only a flag for read-only.
    assert (path.stat().st_mode & 0o777, xg.load(path)) == (mode, {"n": 1})


def test_any_cut_and_any_flipped_bit_is_noticed(path):
    shared = nn.State(np.arange(2))
    xg.save(path, {"a": shared, "b": shared, "z": np.array(1j), "e": np.ones((0, 2), np.float32)})
    whole = path.read_bytes()
    spoilt = [whole[:n] for n in range(len(whole))] + [whole + b"\0"]
    for n, byte in enumerate(whole):
        spoilt += [whole[:n] + bytes([byte ^ 1 << bit]) + whole[n + 1 :] for bit in range(8)]
    with path.open("r+b", buffering=0) as file:
        for contents in spoilt:
            file.seek(0)
            file.truncate(file.write(contents))
            with pytest.raises(xg.LoadError):
                xg.load(path)


def entry(shape, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}


@pytest.mark.parametrize(
    ("header", "size", "words"),
    [
        ({"x": entry([2**40], 2**42)}, 4, "intact"),
        ({"x": entry([2**62, 2**62], 4)}, 4, "intact"),
        ({"x": entry([0, 2**63], 0)}, 0, "intact"),
        ({"x": entry([0, 2**40, 2**40], 0)}, 0, "intact"),
        ({"x": entry([1] * 100, 4)}, 4, "intact"),
        ({"x": entry([-1], 4)}, 4, "intact"),
        ({"x": entry([1], 4), "y": entry([1], 4)}, 4, "intact"),
        ([[[]]], 0, "intact"),
        ({"x": entry([1], 1, "F8_E4M3")}, 1, "'x' is F8_E4M3"),
        ({"__metadata__": {"xpgrad.format": "2"}}, 0, "format '2'.*\n.*upgrade"),
    ],
)
def test_an_absurd_or_newer_header(path, header, size, words):
    forged(path, header, bytes(size))
    with pytest.raises(xg.LoadError, match=words):
        xg.load(path)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"\xff" * 16, "intact"),
        (b"<html>Not found</html>", "intact"),
        (pickle.dumps([1]), "pickle"),
    ],
)
def test_a_file_of_another_kind(path, contents, words):
    path.write_bytes(contents)
    with pytest.raises(xg.LoadError, match=words):
        xg.load(path)


def test_every_mismatch_with_like_is_listed(path):
    xg.save(path, {"0.weight": np.ones((3, 2)), "1.weight": np.ones((2, 2), complex), "x": 1})
    with pytest.raises(xg.LoadError, match=path.name) as caught:
        xg.load(path, like=tied())
    for words in ["(3, 2), not (2, 2)", "complex128", "'0.bias' is missing", "'x' is unexpected"]:
        assert words in str(caught.value)


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_files_pass_to_and_from_pytorch(path, device, name):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    theirs = torch.nn.Sequential(torch.nn.Linear(3, 2)).to(getattr(torch, name))
    save_file(theirs.state_dict(), path, metadata={"format": "pt"})
    assert xg.load(path)["0.weight"].dtype == getattr(xp, name)
    ours = xg.load(path, like=xg.to_device(nn.Sequential(nn.Linear(3, 2)), device))
    assert_equal(ours[0].weight, theirs[0].weight.detach().float().numpy())

    ours[0].bias.value = on(device, random(2, dtype=np.float32))
    xg.save(path, xg.astype(xg.to_device(ours, "cpu"), getattr(xp, name)))
    theirs.load_state_dict(load_file(path))
    assert theirs[0].bias.equal(torch.tensor(random(2, dtype=np.float32)).to(theirs[0].bias.dtype))


def test_saving_under_jit_raises(path):
    with pytest.raises(xg.TraceError, match="Saving"):
        xg.jit(lambda model: xg.save(path, model))(tied())
    assert not path.exists()
