"""Gathers, with int64 indices on the device. None repeats, so the cache cannot serve a read."""

import torch

import ndlayout as nl

from .cases import case, side_by_side


def embedding(table, count):
    ids = torch.randperm(len(table), device="cuda")[:count]
    trial = side_by_side(
        lambda table, ids: table[ids],
        lambda table, ids: table.index_select(0, ids),
        table,
        ids,
        exact=True,
    )
    trial.nbytes = ids.nbytes + 2 * trial.expected.nbytes
    return trial


def _take(x):
    return side_by_side(
        lambda x, ids: nl.take(x, ids, -1),
        lambda x, ids: x.index_select(-1, ids),
        x,
        torch.randperm(x.shape[-1], device="cuda"),
        exact=True,
    )


def _take_along_axis(x):
    order = x.argsort(-1)
    return side_by_side(nl.take_along_axis, lambda x, ids: x.gather(-1, ids), x, order, exact=True)


CASES = [
    case("x[ids] of 16384 rows", embedding, (50257, 4096), "bfloat16", count=16384),
    case("take along -1", _take, (8192, 4096)),
    case("take_along_axis along -1", _take_along_axis, (8192, 4096)),
]
