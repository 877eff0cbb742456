"""A loader's place in its epochs, through copies and through files."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn


def make(count=10, size=2, shuffle=True, **options):
    return xg.DataLoader(np.arange(float(count)), size, shuffle, seed=0, **options)


def order(batches):
    return [x for batch in batches for x in xg.to_numpy(batch).tolist()]


def orders(count):
    loader = make()
    return [order(loader) for _ in range(count)]


COPIES = {
    "to_device": xg.to_device,
    "in a tuple": lambda loader, device: xg.to_device((loader, make(), np.ones(2)), device)[0],
    "astype": lambda loader, device: xg.astype(loader, np.float32),
    "both": lambda loader, device: xg.astype(xg.to_device(loader, device), np.float32),
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_a_copy_for_each_epoch_goes_on_from_the_last(device, copy):
    loader = make()
    seen = [order(copy(loader, device)) for _ in range(3)]
    assert seen == orders(3)
    assert seen[0] != seen[1] != seen[2]


def test_the_original_and_each_device_go_through_the_same_orders(other_device):
    loader, seen = make(), []
    for _ in range(3):
        there, here = (order(xg.to_device(loader, x)) for x in (other_device, "cpu"))
        assert there == here == order(loader)
        seen.append(there)
    assert seen == orders(3)


def test_a_copy_with_a_model_is_a_run_of_its_own(device):
    run = nn.Linear(1, 1), make()
    assert [order(xg.to_device(run, device)[1]) for _ in range(2)] == orders(1) * 2
    assert int(run[1].epoch) == 0


@pytest.mark.parametrize("taken", [2, 5])
def test_the_original_saves_and_resumes_what_its_copies_have_done(device, taken):
    loader, resumed = make(), make()
    seen = order(xg.to_device(loader, device))
    seen += order(itertools.islice(xg.to_device(loader, device), taken))
    order(xg.to_device(resumed, device))  # A load has the last word.
    xg.load_state_dict(resumed, xg.state_dict(loader))
    while len(seen) < 30:
        seen += order(xg.to_device(resumed, device))
    assert seen == [*itertools.chain(*orders(3))]


@pytest.mark.parametrize(
    "before", [make(4), make(4, 3), make(12), make(10, 4, drop_last=True), make(4, shuffle=False)]
)
def test_a_finished_epoch_is_followed_by_a_whole_one(device, before, tmp_path):
    order(itertools.islice(before, len(before)))
    xg.save(tmp_path / "loader", before)
    loader = xg.load(tmp_path / "loader", like=xg.to_device(make(), device))
    assert sorted(order(loader)) == list(range(10))


@pytest.mark.parametrize(
    ("before", "words"),
    [(make(4), "4 samples"), (make(12), "12 samples"), (make(shuffle=False), "shuffle=False")],
)
def test_part_of_an_epoch_of_other_samples_is_refused(before, words):
    next(iter(before))
    loader = make()
    with pytest.raises(xg.LoadError, match=f"part way through .*{words}.* 10 samples"):
        xg.load_state_dict(loader, xg.state_dict(before))
    assert order(loader) == orders(1)[0]


def test_another_batch_size_takes_up_the_rest_of_an_epoch():
    before, loader = make(), make(size=3)
    seen = order(itertools.islice(before, 2))
    xg.load_state_dict(loader, xg.state_dict(before))
    assert seen + order(loader) == orders(1)[0]


def test_a_state_saved_by_0_1_0_resumes():
    saved = xg.load(Path(__file__).parents[1] / "format_1.safetensors")
    tree = {"loader": make(6)}
    order(tree["loader"])
    xg.load_state_dict(tree, {name: x for name, x in saved.items() if name.startswith("loader.")})
    assert order(tree["loader"]) == [0, 2, 1, 4]


def test_a_state_without_the_loader_leaves_it_alone():
    tree = {"loader": make(), "epoch": 0}
    next(iter(tree["loader"]))
    missing, _ = xg.load_state_dict(tree, {"epoch": 3}, strict=False)
    assert "loader.position" in missing
    assert order(tree["loader"]) == orders(2)[1]
