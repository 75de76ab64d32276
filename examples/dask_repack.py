"""Repacks a sharded .safetensors checkpoint on a Dask cluster, one task for each shard.

    python examples/dask_repack.py model/model.safetensors.index.json packed --dtype bfloat16

Weights get the blocked layouts below, and every other tensor is copied as it is. Only paths and
byte counts pass through the scheduler, so a worker holds one shard at a time. The new index is
written last: a folder that has one is complete.
"""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path

import dask
from dask.distributed import Client, LocalCluster

import ndlayout as nl

FORMATS = {2: "AB16b16a", 4: "OIhw16i16o"}  # by rank: linear layers and convolutions


def repack_shard(source: Path, target: Path, dtype: str) -> int:
    """Returns the bytes that the tensors now take, with their padding."""
    tensors = nl.load(source, mmap=True)
    for name, x in tensors.items():
        if x.ndim in FORMATS and nl.isdtype(x.dtype, "real floating"):
            tensors[name] = x.to(FORMATS[x.ndim], dtype)
    nl.save(target, tensors)
    return sum(x.storage.nbytes for x in tensors.values())


def repack(index_path: Path, folder: Path, dtype: str) -> dict:
    """Runs on the current Dask client, and returns the new index."""
    index = json.loads(index_path.read_text(encoding="utf-8"))
    shards = sorted(set(index["weight_map"].values()))
    for shard in shards:
        if Path(shard).name != shard or shard in ("", ".."):
            raise ValueError(f"{index_path} names the shard {shard!r}, which is not beside it")
    if folder.resolve() == index_path.parent.resolve():
        raise ValueError(f"{folder} holds the checkpoint itself; choose another folder")

    source, folder = index_path.parent.resolve(), folder.resolve()  # a worker's cwd may differ
    folder.mkdir(parents=True, exist_ok=True)
    (folder / index_path.name).unlink(missing_ok=True)
    tasks = [dask.delayed(repack_shard)(source / shard, folder / shard, dtype) for shard in shards]
    index.setdefault("metadata", {})["total_size"] = sum(dask.compute(*tasks))
    (folder / index_path.name).write_text(json.dumps(index, indent=2), encoding="utf-8")
    return index


def local_cluster(workers: int) -> LocalCluster:
    """Worker processes that listen on the loopback interface only."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its HTTP server starts regardless
        env={"NDLAYOUT_NUM_THREADS": "1"},  # the workers are the parallelism
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("index", type=Path, help="the checkpoint's .safetensors.index.json")
    parser.add_argument("folder", type=Path, help="where the new shards and index go")
    parser.add_argument("--dtype", default="bfloat16", help="of the weights (default: bfloat16)")
    parser.add_argument("--workers", type=int, default=2, help="processes to start (default: 2)")
    parser.add_argument("--scheduler", help="the address of a running cluster to use instead")
    options = parser.parse_args(argv)

    with ExitStack() as stack:
        cluster = options.scheduler or stack.enter_context(local_cluster(options.workers))
        stack.enter_context(Client(cluster))
        index = repack(options.index, options.folder, options.dtype)
    tensors, size = index["weight_map"], index["metadata"]["total_size"]
    print(f"{len(tensors)} tensors in {len(set(tensors.values()))} shards, {size:,} bytes")


if __name__ == "__main__":
    main()
