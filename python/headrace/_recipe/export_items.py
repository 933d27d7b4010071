"""The file of an export that holds a retrieval model's items, as docs/formats.md specifies it."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace._recipe.exact_search import Integers
from headrace._recipe.export_chain import EXPORT_FILE, FORMAT, VERSION, Link
from headrace._recipe.item_index import Clustering, Effort
from headrace._storage.interface import reporting
from headrace._storage.sealed import altered, seal
from headrace._train.items import Items

_FILE_NAME = re.compile(r"items-[0-9a-f]{32}\.arrow")


class StoredItems(NamedTuple):
    """``clustering`` is set if the items are searched through an index."""

    items: Items
    clustering: Clustering | None


def encode_items(stored: StoredItems) -> tuple[str, memoryview]:
    """The file's name, which holds its checksum, and its content."""
    (names, ids, counts, vectors), clustering = stored
    rows = pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])
    columns, metadata = {"item": names, "id": ids, "count": counts, "vector": rows}, {}
    if clustering is not None:
        columns["list"] = clustering.lists
        metadata = {
            "bounds": base64.b64encode(clustering.bounds.tobytes()),
            "efforts": json.dumps([effort._asdict() for effort in clustering.efforts]).encode(),
        }
    batch, stream = pa.record_batch(columns, metadata=metadata), pa.BufferOutputStream()
    with pa.ipc.new_file(stream, batch.schema) as writer:
        writer.write_batch(batch)
    content = memoryview(stream.getvalue())
    return _name_of(content), content


def items_file(link: Link) -> str | None:
    name = link.content.get("items")
    if name is not None and not _FILE_NAME.fullmatch(name):
        raise altered(f"{link.name}/{EXPORT_FILE}")
    return name


def read_items(link: Link) -> StoredItems | None:
    """They stay in their file, memory-mapped. A ranking model has none."""
    if (name := items_file(link)) is None:
        return None
    link.storage.fetch([name])
    with reporting(f"cannot read {link.name}/{name}"):
        content = pa.memory_map(bytes(link.storage.local / name)).read_buffer()
    if _name_of(memoryview(content)) != name:
        raise altered(f"{link.name}/{name}")
    batch = pa.ipc.open_file(content).get_batch(0)
    dim = batch["vector"].type.list_size
    vectors = batch["vector"].flatten().to_numpy().reshape(-1, dim)
    items = Items(batch["item"], batch["id"].to_numpy(), batch["count"].to_numpy(), vectors)
    if "list" not in batch.schema.names:
        return StoredItems(items, None)
    metadata = batch.schema.metadata
    bounds = np.frombuffer(base64.b64decode(metadata[b"bounds"]), np.float32).reshape(-1, dim + 1)
    efforts = tuple(Effort(**each) for each in json.loads(metadata[b"efforts"]))
    return StoredItems(items, Clustering(bounds, batch["list"].to_numpy(), efforts))


def erase_items(link: Link, ids: Integers) -> Integers:
    """Rewrites the export without those items, and gives the ids that it had.

    The caller holds the claim. A crash leaves the old items or the new, and a spare file that the
    next call removes.
    """
    if (stored := read_items(link)) is None:
        return ids[:0]
    storage, content, (items, clustering) = link.storage, dict(link.content), stored
    is_kept = ~np.isin(items.ids, ids)
    if not is_kept.all():
        names, counts = items.names.filter(is_kept), items.counts[is_kept]
        kept = Items(names, items.ids[is_kept], counts, items.vectors[is_kept])
        if clustering is not None:
            lists = clustering.lists[is_kept]
            # The centroid of a list that is left empty may be an erased item's own vector.
            is_used = np.bincount(lists, minlength=len(clustering.bounds)) > 0
            clustering = Clustering(clustering.bounds * is_used[:, None], lists, clustering.efforts)
        content["items"], data = encode_items(StoredItems(kept, clustering))
        storage.write(content["items"], bytes(data))
        del content["checksum"]
        storage.write(EXPORT_FILE, seal(FORMAT, VERSION, content))
    for name in storage.names():
        if _FILE_NAME.search(name) and name != content["items"]:
            storage.remove(name)
    return items.ids[~is_kept]


def _name_of(content: memoryview) -> str:
    return f"items-{hashlib.sha256(content).hexdigest()[:32]}.arrow"
