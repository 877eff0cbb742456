"""PyTorch as a contender: eager, captured as a CUDA graph, and compiled. Adam is always fused."""

from __future__ import annotations

from contextlib import nullcontext

import torch
import torch._dynamo  # Optimisers import it on first use, which takes seconds.
from torch import Tensor

from harness.contenders import Trainer
from harness.contenders.torch_models import MODELS
from harness.workloads import LEARNING_RATE, Problem

DEVICES = {"cpu": "cpu", "gpu": "cuda"}
SYNCHRONIZE = {"cpu": torch.cpu.synchronize, "gpu": torch.cuda.synchronize}


class Training:
    """A model, its optimiser and its batch, on the device."""

    def __init__(self, problem: Problem, device: str, *, capturable: bool = False) -> None:
        make, self.loss = MODELS[problem.name]
        self.model = make(problem.size)
        self.weights = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self.weights |= {name: torch.tensor(array) for name, array in problem.weights.items()}
        self.model.to(DEVICES[device]).load_state_dict(self.weights)
        self.batch = [torch.tensor(array, device=DEVICES[device]) for array in problem.batch]
        if problem.name == "resnet":
            self.model.to(memory_format=torch.channels_last)
            self.batch[0] = self.batch[0].contiguous(memory_format=torch.channels_last)
        self.precision = nullcontext()
        if problem.mixed:
            # No weight is cast twice in a step, and a cache of casts is unsafe under capture.
            self.precision = torch.autocast(DEVICES[device], torch.bfloat16, cache_enabled=False)
        self.opt = torch.optim.Adam(
            self.model.parameters(), LEARNING_RATE, fused=True, capturable=capturable
        )

    def step(self) -> Tensor:
        with self.precision:
            value = self.loss(self.model, *self.batch)
        value.backward()
        self.opt.step()
        self.opt.zero_grad(set_to_none=True)
        return value.detach()

    def rewind(self) -> None:
        """Undoes all steps in place, since a graph holds the addresses."""
        self.model.load_state_dict(self.weights)
        for state in self.opt.state.values():
            for tensor in state.values():
                tensor.zero_()


class GraphedStep:
    """A whole step as one CUDA graph. The first call captures it, and so pays for that."""

    def __init__(self, training: Training) -> None:
        self.training = training
        self.graph = torch.cuda.CUDAGraph()
        self.value: Tensor | None = None

    def __call__(self) -> Tensor:
        if self.value is None:
            self.value = self._capture()
        self.graph.replay()
        return self.value

    def _capture(self) -> Tensor:
        # Compiling, tuning and making Adam's state must be over before the capture begins.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self.training.step()
        torch.cuda.synchronize()
        with torch.cuda.graph(self.graph, stream=stream):
            value = self.training.step()
        # The losses that are compared then come from the very graph that is timed.
        self.training.rewind()
        return value


def start(device: str) -> dict[str, str]:
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    SYNCHRONIZE[device]()
    return {"PyTorch": str(torch.__version__)}


def eager(problem: Problem, device: str) -> Trainer:
    return Trainer(Training(problem, device).step, SYNCHRONIZE[device])


def graphed(problem: Problem, device: str) -> Trainer:
    return Trainer(GraphedStep(Training(problem, device, capturable=True)), SYNCHRONIZE[device])


def compiled(problem: Problem, device: str) -> Trainer:
    """The loss and its gradient compiled. On the GPU, the whole step is then captured too."""
    on_gpu = device == "gpu"
    training = Training(problem, device, capturable=on_gpu)
    training.loss = torch.compile(training.loss, fullgraph=True, dynamic=False)
    return Trainer(GraphedStep(training) if on_gpu else training.step, SYNCHRONIZE[device])
