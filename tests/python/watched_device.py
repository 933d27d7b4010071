"""Notes each wait of a training step for its device, and refuses tensors that are left behind.

Without a GPU, PyTorch's "meta" device stands in beside the emulated tables. It holds no values,
so all that is read from it is 1.
"""

import contextlib
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from headrace import _core
from headrace._embedding.gpu import Gpu
from headrace.torch import _embedding, _transfer
from headrace.torch._learner import Learner
from helpers import EMULATED

aten = torch.ops.aten


class Watch(TorchDispatchMode):
    """`steps` has the causes of each step's waits."""

    def __init__(self):
        super().__init__()
        self.device = "meta" if EMULATED else "cuda"
        self.steps, self.waits, self.tables = [], [], []
        # The tables' count of waits, each time that their stream was made to follow PyTorch's.
        self.followed = []
        self.events_recorded = self.events_awaited = 0

    def waits_of_tables(self):
        return sum(_core.gpu_traffic(each._native)["waits"] for each in self.tables)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        on_device = any(not each.is_cpu for each in tensors)
        if func is aten._to_copy.default:
            to_host = kwargs.get("device", args[0].device).type == "cpu"
            if to_host != args[0].is_cpu and not kwargs.get("non_blocking"):
                self.waits.append("a blocking copy")
            if to_host and args[0].is_meta:
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        elif func is aten._local_scalar_dense.default and on_device:
            self.waits.append("item()")
            if args[0].is_meta:
                return torch.ones((), dtype=args[0].dtype).item()
        elif on_device and any(each.is_cpu and each.dim() for each in tensors):
            assert func in (aten.copy_.default, aten.index.Tensor), f"{func} mixes devices"
            self.waits.append("a blocking copy")
        return func(*args, **kwargs)


class WatchedStream:
    """An event passes only with a wait for it, for a later one, or by tables that follow it."""

    def __init__(self, watch, real):
        self._watch, self._real = watch, real

    def record_event(self):
        self._watch.events_recorded += 1
        self._number = self._watch.events_recorded
        self._next = len(self._watch.followed)
        self._event = self._real and self._real.record_event()
        return self

    def query(self):
        waits = self._watch.waits_of_tables()
        has_passed = any(waits > each for each in self._watch.followed[self._next :])
        has_passed |= self._number <= self._watch.events_awaited
        assert not has_passed or self._event is None or self._event.query()
        return has_passed

    def synchronize(self):
        self._watch.waits.append("an event")
        self._watch.events_awaited = self._number
        if self._event is not None:
            self._event.synchronize()


def _pool_on_meta(patch):
    def to_meta(function):
        return lambda *arguments: function(*arguments).to("meta", non_blocking=True)

    def from_meta(ctx, grads):
        backward(ctx, [None if each is None else torch.ones(each.shape) for each in grads])

    backward = _embedding._backward_on_gpu
    patch.setattr(Gpu, "device", torch.device("meta"))
    patch.setattr(_embedding, "_backward_on_gpu", from_meta)
    for name in ("gpu_packed", "gpu_vectors"):
        patch.setattr(_core, name, to_meta(getattr(_core, name)))


@contextlib.contextmanager
def _waits_that_cuda_sees(watch):
    """These include the ones inside PyTorch's operators."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    watch.waits += [
        f"{each.filename}:{each.lineno}"
        for each in caught
        if "called a synchronizing" in str(each.message)
    ]


@contextlib.contextmanager
def watched_device(monkeypatch):
    watch, train, current_stream = Watch(), Learner.train, _transfer._current_stream

    def watched_train(learner, *arguments):
        watch.tables, watch.waits = learner.embeddings, []
        before = watch.waits_of_tables()
        with contextlib.nullcontext() if EMULATED else _waits_that_cuda_sees(watch):
            result = train(learner, *arguments)
        watch.steps.append(watch.waits + ["the tables"] * (watch.waits_of_tables() - before))
        return result

    def watched_follow(*arguments, follow=_core.follow_stream):
        watch.followed.append(watch.waits_of_tables())
        follow(*arguments)

    def watched_stream(device):
        return None if device.type == "cpu" else WatchedStream(watch, current_stream(device))

    with monkeypatch.context() as patch, watch:
        patch.setattr(Learner, "train", watched_train)
        patch.setattr(_transfer, "_current_stream", watched_stream)
        patch.setattr(_core, "follow_stream", watched_follow)
        if EMULATED:
            _pool_on_meta(patch)
        yield watch
