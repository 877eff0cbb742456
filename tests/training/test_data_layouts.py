"""The loader finds the samples in its data, or says that it cannot tell."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_equal, is_native, on

import xpgrad as xg
from xpgrad import nn

ROWS = np.arange(300.0).reshape(100, 3)


def first(data, size=2, device="cpu", **options):
    return next(iter(xg.to_device(xg.DataLoader(data, size, **options), device)))


def test_a_list_of_numbers_in_a_sample_is_one_array(device, maybe_jit):
    batch = first([{"ids": [1, 2, 3]}, {"ids": [4, 5, 6]}], device=device)
    assert is_native(batch["ids"], device)
    assert_equal(batch["ids"], [[1, 2, 3], [4, 5, 6]])
    table = xg.to_device(nn.Embedding(7, 4), device)
    assert maybe_jit(table)(batch["ids"]).shape == (2, 3, 4)


@pytest.mark.parametrize(
    "value", [[0.5, 1], [True], [], [[1, 2, 3], [4, 5, 6]], [(1, 2)], list(np.ones(3, np.float32))]
)
def test_any_regular_list_is_stacked_as_numpy_would(value):
    expected = np.array([value, value])
    for batch in [first([value] * 2), first([(value, 0)] * 2)[0], first([value, np.array(value)])]:
        np.testing.assert_array_equal(batch, expected, strict=True)


def test_a_list_of_scalars_is_an_array_on_every_device(device):
    row = [on(device, 1), on(device, 2), on(device, 3)]
    assert_equal(first([row, row]), [[1, 2, 3]] * 2)


def test_tuples_and_lists_of_unlike_items_are_fields():
    for sample, shapes in [
        ((0.5, 1), [(2,), (2,)]),
        ([[1, 2, 3], 0], [(2, 3), (2,)]),
        ([np.ones(3), np.ones(3)], [(2, 3), (2, 3)]),
    ]:
        assert [x.shape for x in first([sample] * 2)] == shapes


def test_lists_of_words_stay_whole():
    words = [["a", "b", "c"], [], ["d"]]
    assert first([{"words": x} for x in words], 3) == {"words": words}


def test_ragged_lists_raise():
    with pytest.raises(ValueError, match=r"shape \(3,\) at 'ids', and another the shape \(2,\)"):
        first([{"ids": [1, 2, 3]}, {"ids": [4, 5]}])


@pytest.mark.parametrize("shape", [(100, 3), (4, 3), (40, 784), (10, 3, 8, 8)])
def test_a_list_of_rows_is_of_samples(device, shape):
    rows = np.arange(np.prod(shape)).reshape(shape)
    for data in [[on(device, row) for row in rows], rows.tolist()]:
        assert len(xg.DataLoader(data).dataset) == len(rows)
        assert_equal(first(data, device=device), rows[:2])


def test_many_ragged_arrays_are_samples_even_if_they_are_equally_long():
    with pytest.raises(ValueError, match="collate_fn that pads"):
        first([np.ones((8, n)) for n in range(1, 41)])


@pytest.mark.parametrize("shape", [(1, 5), (2, 3), (3, 3), (3, 28, 28), (10, 28, 28)])
def test_a_list_that_can_be_read_either_way_raises(shape):
    arrays = list(np.ones(shape))
    with pytest.raises(ValueError, match=rf"(?s)part of {shape[1]} samples.*np.stack.*a tuple"):
        xg.DataLoader(arrays)
    assert len(xg.DataLoader(tuple(arrays)).dataset) == shape[1]
    assert len(xg.DataLoader(arrays, collate_fn=np.stack).dataset) == shape[0]


def test_a_list_of_unlike_or_long_arrays_is_of_parts():
    for parts in [[ROWS, ROWS[:, :1]], [ROWS[:, 0], np.arange(100)], [ROWS] * 2, [ROWS] * 3]:
        assert len(xg.DataLoader(parts).dataset) == 100
    assert len(xg.DataLoader({"views": [ROWS, ROWS]}).dataset) == 100


@pytest.mark.parametrize("data", [tuple(ROWS), {"x": list(ROWS)}, (list(ROWS), list(ROWS))])
def test_rows_inside_a_tree_raise(data):
    with pytest.raises(ValueError, match=r"(?s)100 arrays.*parts of 3 samples.*np.stack"):
        xg.DataLoader(data)


@pytest.mark.parametrize("names", [None, [2, 0, 1], ["a", "b", "c"]])
def test_a_data_frame_gives_rows(device, names):
    frame = pd.DataFrame(ROWS, index=range(99, -1, -1), columns=names)
    labels = pd.Series(np.arange(100), frame.index)
    assert len(xg.DataLoader(frame, 10)) == 10
    assert_equal(first(frame, device=device), ROWS[:2])
    assert_equal(first(frame, collate_fn=np.stack), ROWS[:2])
    for data in [(frame, labels), [frame, labels]]:
        x, y = first(data, device=device)
        assert_equal(x, ROWS[:2])
        assert_equal(y, [0, 1])


def test_a_series_in_a_sample_is_an_array(device):
    samples = [{"x": row} for _, row in pd.DataFrame(ROWS).iterrows()]
    batch = first(samples, device=device)["x"]
    assert is_native(batch, device)
    assert_equal(batch, ROWS[:2])


def test_a_series_goes_by_position_and_not_by_label():
    assert_equal(first(pd.Series([5, 6, 7], index=[2, 0, 1])), [5, 6])
    assert first(pd.Series(["a", "b", "c"], index=[2, 0, 1])) == ["a", "b"]


def test_a_data_frame_with_text_needs_a_collate_fn():
    frame = pd.DataFrame([["ab", 1], ["c", 2]])
    with pytest.raises(TypeError, match="dict of its numeric columns"):
        xg.DataLoader(frame)
    lengths = first(frame, collate_fn=lambda rows: np.array([len(text) * n for text, n in rows]))
    assert_equal(lengths, [2, 2])
