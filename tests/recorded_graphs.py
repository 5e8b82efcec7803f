"""Stands in for CUDA graphs on the CPU, and compares a prepared model with a plain one.

A replay repeats the recorded ATen and library calls on the same memory, and runs none of the Python
that made them. So whatever a graph would freeze is frozen here too.
"""

import copy
import threading
from functools import partial

import torch
from tiny_models import tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import wavefit as wf
from wavefit._library import WITH_WORKSPACE, lib
from wavefit._torch_arrays import TORCH
from wavefit.integrations.inference import graphs
from wavefit.integrations.inference.step import Step

_thread = threading.local()


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.launches, self.operators = [], [], []
        self.descriptions = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in func.tags, f"{func} reads on the host"
        _thread.recorder = None  # an operator repeats its own calls of the library
        result = func(*args, **(kwargs or {}))
        _thread.recorder = self
        # Aliases keep the old memory when a parameter is given new data.
        held = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
        if not func.is_view:
            self.calls.append(partial(_repeat, func, *held))
            self.operators += [] if "empty" in str(func) else [func]
        return result


def _repeat(func, args, kwargs, result):
    again = func(*args, **kwargs)
    for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


def _recorded(function, *arguments):
    status, recorder = function(*arguments), getattr(_thread, "recorder", None)
    if recorder and status == 0 and not function.__name__.endswith(("_workspace", "_bytes")):
        recorder.calls.append(partial(function, *arguments))
        recorder.launches.append(function.__name__.removeprefix("wavefit_"))
    return status


def _kept(describe, *arguments):
    """Options refer to some tensors' descriptions by address alone."""
    description = describe(*arguments)
    if recorder := getattr(_thread, "recorder", None):
        recorder.descriptions.append(description)
    return description


class Graphs:
    """Counts captures and steps. On a GPU the graphs are real."""

    def __init__(self, monkeypatch):
        self.captures, self.steps, self.recorder = 0, [], None
        self._capture_on_gpu, run = graphs.capture, Step.run

        def counted(step, *arguments):
            self.steps.append(type(step).__name__ if step.replay else "no graph")
            return run(step, *arguments)

        monkeypatch.setattr(Step, "run", counted)
        monkeypatch.setattr(graphs, "exist_on", lambda device: True)
        monkeypatch.setattr(graphs, "capture", self._capture)
        monkeypatch.setitem(vars(TORCH), "describe", partial(_kept, TORCH.describe))
        for name, (query, call) in WITH_WORKSPACE.items():
            monkeypatch.setitem(WITH_WORKSPACE, name, (query, partial(_recorded, call)))
        for name, call in list(vars(lib).items()):
            if name.startswith("wavefit_"):
                monkeypatch.setattr(lib, name, partial(_recorded, call))

    def _capture(self, function, device):
        self.captures += 1
        if device.type == "cuda":
            return self._capture_on_gpu(function, device)
        recorder = self.recorder = _thread.recorder = _Recorder()
        try:
            with recorder:
                result = function()
        finally:
            _thread.recorder = None

        def replay():
            with torch.no_grad():
                for call in recorder.calls:
                    call()
            return result

        return replay

    def take_steps(self):
        """The kinds of step that have run since the last look."""
        steps, self.steps = set(self.steps), []
        return steps


def model_of(architecture, device="cpu", scheme="nf4", dtype=torch.float32, **changes):
    """In fp32, rounding is too small to change which token is chosen."""
    changes = {"max_position_embeddings": 1024} | changes
    model = tiny_model(architecture, dtype, **changes)
    for name, parameter in model.named_parameters():
        if "norm" in name and name.endswith("weight"):  # ones would hide a lost one
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    model.to(device)
    return wf.torch.convert(model, scheme) if scheme else model


def prepared_copy(model):
    return wf.torch.for_inference(copy.deepcopy(model))


def prompt(device="cpu", lengths=(9, 5), seed=1):
    """Padded on the left."""
    shape, generator = (len(lengths), max(lengths)), torch.Generator().manual_seed(seed)
    mask = (torch.arange(shape[1], 0, -1) <= torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(2, 96, shape, generator=generator) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def generate(model, inputs=None, **options):
    torch.manual_seed(3)
    options = {"max_new_tokens": 6, "pad_token_id": 0, "eos_token_id": None} | options
    return model.generate(**(inputs or prompt(model.device)), **options)


def assert_same_logits(fast, plain, inputs=None, tolerance=1e-4, **options):
    """Along the plain model's text, so that one close choice does not spoil the rest."""
    options |= {"return_dict_in_generate": True, "output_logits": True}
    expected = generate(plain, inputs, **options)

    def follow(ids, scores):
        chosen = expected.sequences[:, ids.shape[1], None]
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0)

    found = generate(fast, inputs, logits_processor=[follow], **options)
    assert torch.equal(found.sequences, expected.sequences)
    for ours, theirs in zip(found.logits, expected.logits, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()
    return found, expected
