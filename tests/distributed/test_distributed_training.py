"""Several ranks train as one process does on the joined batches."""

import contextlib
import io

import numpy as np
import pytest
from helpers import assert_close, assert_state, random, state
from launching import Job

import xpgrad as xg
from xpgrad import nn, optim, xp
from xpgrad.distributed import all_mean, broadcast, rank, world_size

# In batches of 5, the last has one sample, and leaves every rank but the first empty.
POINTS, LABELS = random(11, 3), np.arange(11) % 2


def loss(model, x, y):
    # The reshape fails without samples.
    return nn.cross_entropy(model(xp.reshape(x, (x.shape[0], -1))), y)


def accuracy(model, x, y):
    return xp.argmax(model(x), axis=-1) == y


class Relayed(nn.Linear):
    """Its bias comes from a cell that the step before has written from `source(x)`."""

    def __init__(self, source):
        super().__init__(3, 2)
        self.source, self.first, self.second = source, nn.State(0.0), nn.State(0.0)

    def forward(self, x):
        y = super().forward(x)
        self.bias.value = xp.broadcast_to(self.second, (2,))
        self.second[...] = self.first
        self.first[...] = self.source(x)
        return y


def started(device, model, data=(POINTS, LABELS), batch_size=5, shuffle=False):
    model = xg.astype(model, xp.float64)
    opt = optim.Optimizer(model, optim.sgd(0.1, momentum=0.9))
    return xg.to_device((model, opt, xg.DataLoader(data, batch_size, shuffle)), device)


class Augmented:
    def __len__(self):
        return 11

    def __getitem__(self, n):
        return xg.random.uniform(xg.random.next_key())


def unshared(device, folder):
    """Rank 0 alone reads it."""
    loader = xg.DataLoader(np.arange(11), 5, shuffle=True, shard=False)
    return [x.tolist() for x in loader] if rank() == 0 else None


def shares(device, folder):
    xg.seed(rank())
    samples = [{"x": np.full(2, n), "name": str(n)} for n in range(11)]
    loaders = [
        xg.DataLoader(np.arange(11), 5, shuffle=True),
        xg.DataLoader(samples, 5),
        xg.DataLoader(np.arange(11), 4, drop_last=True),
        xg.DataLoader(Augmented(), 5, seed=0),
    ]
    return [xg.to_numpy([*loader, *loader]) for loader in xg.to_device(loaders, device)]


def by_fit(device, folder):
    xg.seed(rank())
    model, opt, loader = started(device, nn.Linear(3, 2), shuffle=True)
    nn.freeze(model.bias)
    validation = xg.to_device(xg.DataLoader((POINTS[:6], LABELS[:6]), 5), device)
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        history = xg.fit(
            model, opt, loss, loader, epochs=2, validation=validation, metrics=accuracy
        )
    assert ("Epoch 2/2" in shown.getvalue()) == (rank() == 0)
    return state((model, opt, {name: np.array(values) for name, values in history.items()}))


def by_hand(device, folder):
    @xg.jit
    def step(model, opt, x, y):
        grads = xg.grad(lambda model: nn.cross_entropy(model(x), y))(model)
        opt.update(model, all_mean(grads, weight=x.shape[0]))

    xg.seed(rank())
    model, opt, loader = started(device, nn.Linear(3, 2), batch_size=10)
    broadcast(model)
    for x, y in loader:
        step(model, opt, x, y)
    return state(model)


def writing_in_the_loss(device, folder):
    """A rank without samples does not call it, and so misses these writes."""

    def averaging(parts, x, y):
        model, ema, calls = parts
        ema.update(model)
        calls += 1
        return loss(model, x, y)

    model = xg.astype(nn.Linear(3, 2), xp.float64)
    parts, opt, loader = started(device, (model, optim.EMA(model, 0.5), nn.State(0.0)))
    xg.fit(parts, opt, averaging, loader, epochs=2, progress=False)
    return state(parts)


def resuming(device, folder):
    def run(file, epochs, seed):
        xg.seed(seed)
        model = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(3))
        model, opt, loader = started(device, model, (POINTS[:9], LABELS[:9]), 9, shuffle=True)
        path = folder / f"{file}-{rank()}"
        history = xg.fit(model, opt, loss, loader, epochs=epochs, checkpoint=path, progress=False)
        assert path.exists() == (rank() == 0)
        return state((model, opt, loader, xg.random.get_state(), history))

    whole = run("whole", 2, seed=0)
    run("halves", 1, seed=0)
    assert_state(run("halves", 2, seed=5 + rank()), whole)
    return whole


def on_data_of_their_own(device, folder):
    def loader():
        count = 9 + rank()
        data = random(12, 3)[-count:], np.arange(count) % 2
        return xg.to_device(xg.DataLoader(data, 4, True, seed=rank(), shard=False), device)

    def begun():
        xg.seed(0)
        return started(device, nn.Linear(3, 2))[:2]

    options = {"checkpoint": folder / "own.safetensors", "progress": False}
    listed, opt = begun()
    own = loader()
    for _ in range(2):
        xg.fit(listed, opt, loss, list(own), progress=False)
    for epochs in (1, 2):
        resumed, opt = begun()
        xg.fit(resumed, opt, loss, loader(), epochs=epochs, **options)
    assert_state(state(resumed), state(listed), 1e-12)
    other = loader()
    other.batch_size += rank() == world_size() - 1
    with pytest.raises(
        (xg.LoadError, RuntimeError), match=f"on rank {world_size() - 1}.*batch_size"
    ):
        xg.fit(*begun(), loss, other, epochs=2, **options)
    return state(resumed)


def statistics_and_masks(device, folder):
    def watching(model, x):
        model["norm"](x)
        model["mask"].value = model["drop"](xp.ones(64))
        return xp.sum(model["norm"].bias)

    model = {"norm": nn.BatchNorm1d(3), "drop": nn.Dropout(0.5), "mask": nn.State(np.zeros(64))}
    model["fixed"] = nn.State(np.array([0.1, -np.inf]))
    model, opt, loader = started(device, model, POINTS, 11)
    xg.fit(model, opt, watching, loader, progress=False)
    return state(model)


def stopping(device, folder):
    def failure(error, points=POINTS, labels=LABELS, **options):
        model, opt, loader = started(device, nn.Linear(3, 2), (points, labels), 6)
        with pytest.raises(error) as raised:
            xg.fit(model, opt, loss, loader, progress=False, **options)
        return f"{type(raised.value).__name__}: {raised.value}", state(model)

    # Each fault lies in the last rank's share of the second batch.
    points, labels = POINTS.copy(), LABELS.copy()
    points[10], labels[10] = np.nan, 9
    found = {"nan": failure(xg.NonFiniteError, points=points)}
    xg.seed(0)
    found["label"] = failure((IndexError, RuntimeError), labels=labels)
    found["file"] = failure((OSError, RuntimeError), checkpoint=folder / "absent" / "run")
    if world_size() > 1:
        found["epochs"] = failure(ValueError, epochs=1 + rank())
        with pytest.raises(ValueError, match="rank 0 has 4 samples where rank 1 has 5 samples"):
            iter(xg.DataLoader(np.arange(4 + rank()), 2, shuffle=True))
        model, opt, _ = started(device, nn.Linear(3, 2))
        batches = xg.to_device([(POINTS, LABELS)] * (rank() > 0), device)
        with pytest.raises(RuntimeError, match="rank 0 has no more batches"):
            xg.fit(model, opt, loss, batches, progress=False)
        for table in (
            nn.Embedding(11, 3, max_norm=0.1),
            nn.freeze(nn.Embedding(11, 3, max_norm=1)),
        ):
            model, opt, loader = started(
                device, nn.Sequential(table, nn.Linear(3, 2)), np.arange(11)
            )
            with pytest.raises(ValueError, match=r"writes '0.weight' from the batch"):
                xg.fit(model, opt, lambda model, x: xp.mean(model(x)), loader, progress=False)
        split = np.roll(POINTS, rank(), 0), LABELS
        for data in (split, list(zip(*split))):
            with pytest.raises(ValueError, match="Ranks 0 and 1 share out the loader, but differ"):
                xg.fit(*started(device, nn.Linear(3, 2))[:2], loss, xg.DataLoader(data, 5))
        for source in (xp.mean, lambda x: xg.random.normal(xg.random.next_key())):
            model, opt, loader = started(device, Relayed(source))
            with pytest.raises(ValueError, match=r"writes 'bias' from the batch"):
                xg.fit(model, opt, loss, loader, progress=False)
        model, opt, loader = started(device, Relayed(lambda x: all_mean(xp.mean(x))), batch_size=11)
        xg.fit(model, opt, loss, loader, progress=False)
    return found


AS_ALONE = [by_fit, by_hand, writing_in_the_loss]
ALL_ALIKE = [*AS_ALONE, resuming, on_data_of_their_own, statistics_and_masks]
PROGRAMS = [shares, unshared, *ALL_ALIKE, stopping]
JOBS = [(2, "cpu"), (3, "strict"), pytest.param((2, "gpu"), marks=pytest.mark.gpu)]


def joined(batches):
    return np.concatenate(batches).tolist()


def check_shares(results, alone):
    shuffled, samples, dropped, drawn = ([*zip(*batches)] for batches in zip(*results))
    assert [joined(parts) for parts in shuffled] == [x.tolist() for x in alone[0]]
    assert sorted(joined(sum(shuffled[:3], ()))) == list(range(11))
    assert [joined(parts) for parts in dropped] == [x.tolist() for x in alone[2]]
    assert [joined(parts) for parts in drawn] == [x.tolist() for x in alone[3]]
    assert all(np.ptp([len(x) for x in parts]) <= 1 for parts in shuffled)
    for parts, whole in zip(samples, alone[1], strict=True):
        assert joined([part["x"] for part in parts]) == whole["x"].tolist()
        assert [name for part in parts for name in part["name"]] == whole["name"]


def check_stopping(results, alone):
    for number, found in enumerate(results):
        message, model = found["nan"]
        assert f"The loss is nan in step 2 of epoch 1, on rank {len(results) - 1}" in message
        assert "The input batch" in message
        assert_state(model, alone["nan"][1], 1e-12)
        message, model = found["label"]
        assert "IndexError" in message
        assert_state(model, alone["label"][1], 1e-12)
        told = "RuntimeError: Rank 0 has failed with " if number else ""
        assert found["file"][0].startswith(f"{told}FileNotFoundError")
        assert "rank 0 has epochs=1 where rank 1 has epochs=2" in found["epochs"][0]


@pytest.mark.parametrize("kind", JOBS, ids=str)
def test_ranks_match_one_process(kind, tmp_path):
    def alone(program):
        xg.seed(0)
        return program("strict", tmp_path)

    job = Job(*kind, tmp_path, PROGRAMS)
    check_shares(job.results(shares), alone(shares))
    check_stopping(job.results(stopping), alone(stopping))
    assert job.results(unshared)[0] == alone(unshared)
    for program in AS_ALONE:
        assert_state(job.results(program)[0], alone(program), 1e-12)
    for program in ALL_ALIKE:
        first, *others = job.results(program)
        for other in others:
            assert_state(other, first)

    model = job.results(statistics_and_masks)[0]
    assert_close(model["norm.running_mean"], 0.1 * POINTS.mean(axis=0))
    assert model["fixed"].tolist() == [0.1, -np.inf]
    # It is the mean of the ranks' masks, each of which holds 0 and 2.
    assert ((model["mask"] > 0.1) & (model["mask"] < 1.9)).any()
