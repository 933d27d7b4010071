"""Stops tf.data's background threads before Python shuts down.

A thread that is calling into Python when the shutdown begins never returns. The process then
aborts, or the iterator's destructor waits for that thread for ever. TensorFlow cannot close an
iterator, but initialising one again cancels its old pipeline and joins that pipeline's threads.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import threading
from collections.abc import Generator, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.data.ops.multi_device_iterator_ops import OwnedMultiDeviceIterator

_exiting = threading.Event()
_reading_processes: set[int] = set()


def stop_pipelines_at_exit() -> None:
    """Notes that this process has a pipeline that calls Headrace."""
    _reading_processes.add(os.getpid())


def until_exit(numbers: Generator[int]) -> Iterator[int]:
    """Ends early at the exit, so that a stage such as ``shuffle`` stops filling its buffer."""
    with contextlib.closing(numbers):
        while not _exiting.is_set() and (number := next(numbers, None)) is not None:
            yield number


@atexit.register
def _stop_pipelines() -> None:
    if os.getpid() not in _reading_processes:
        return
    _exiting.set()
    # Nothing leads from a dataset to its iterators, so this stops every iterator that is left.
    for kind, stop in ((OwnedIterator, _stop), (OwnedMultiDeviceIterator, _stop_feeding)):
        for iterator in gc.get_referrers(kind):
            if type(iterator) is kind and (handle := _handle_of(iterator)) is not None:
                with tf.device(handle.device):
                    stop(handle, _empty_dataset(iterator.element_spec))
    # A later exit handler may still read, with a new iterator.
    _exiting.clear()


def _handle_of(iterator: Any) -> tf.Tensor | None:
    """``None`` if the iterator's constructor failed, or if it is part of a traced function."""
    try:
        handle = tf.nest.flatten(iterator, expand_composites=True)[0]
    except AttributeError:
        return None
    return None if tf.is_symbolic_tensor(handle) else handle


def _empty_dataset(element_spec: Any) -> tf.data.Dataset:
    return tf.data.Dataset.from_generator(tuple, output_signature=element_spec).take(0)


def _stop(handle: tf.Tensor, empty: tf.data.Dataset) -> None:
    tf.raw_ops.MakeIterator(dataset=tf.data.experimental.to_variant(empty), iterator=handle)


def _stop_feeding(handle: tf.Tensor, empty: tf.data.Dataset) -> None:
    tf.raw_ops.MultiDeviceIteratorInit(
        dataset=tf.data.experimental.to_variant(empty),
        multi_device_iterator=handle,
        max_buffer_size=1,
    )
