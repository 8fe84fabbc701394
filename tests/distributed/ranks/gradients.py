"""The differentiable collectives, against one process that holds every rank's tensor."""

import torch

import inspan.distributed as dist

FOLDS = {"SUM": torch.sum, "AVG": torch.mean, "PRODUCT": torch.prod, "MAX": torch.amax}


def compare(world, collective, alone, dtypes=(torch.float64, torch.complex128)):
    """`alone` maps [rank, part, 3] to each rank's result. Second derivatives are compared too."""

    def derivatives(y, x, weights):
        loss = (y.conj() * weights).real.square().sum()
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return y, first, torch.autograd.grad(first.abs().square().sum(), x)[0]

    for dtype in dtypes:
        generator = torch.Generator().manual_seed(0)
        whole = torch.randn(world.size, world.size, 3, dtype=dtype, generator=generator)
        whole = whole.to(world.device).requires_grad_()
        results = alone(whole)
        weights = torch.randn(results.shape, dtype=dtype, generator=generator).to(world.device)
        mine = whole[world.rank].detach().requires_grad_()
        found = derivatives(collective(mine), mine, weights[world.rank])
        torch.testing.assert_close(
            found, [t[world.rank] for t in derivatives(results, whole, weights)]
        )


def for_each_op(world, collective, alone):
    for name, fold in FOLDS.items():
        op, dtypes = (
            getattr(dist.ReduceOp, name),
            [torch.float64, torch.complex128][: 2 - (name == "MAX")],
        )
        compare(world, lambda x, op=op: collective(x, op), lambda x, f=fold: alone(f(x, 0)), dtypes)


def check_all_reduce(world):
    for_each_op(world, dist.nn.all_reduce, lambda folded: folded.expand(world.size, -1, -1))


def check_reduce_scatter(world):
    def collective(x, op):
        result = dist.nn.reduce_scatter(output := x.new_empty(3), list(x), op)
        assert torch.equal(output, result)
        return result

    for_each_op(world, collective, lambda folded: folded)


def check_broadcast(world):
    root = world.size - 1
    compare(
        world, lambda x: dist.nn.broadcast(x.conj(), root), lambda x: x[root].conj().expand_as(x)
    )


def check_all_gather(world):
    def collective(x):
        return torch.stack([part.conj() for part in dist.nn.all_gather(x[0])])

    compare(world, collective, lambda x: x[:, 0].conj().expand_as(x))


def check_all_to_all(world):
    def collective(x):
        parts = dist.nn.all_to_all([torch.empty_like(part) for part in x], list(x))
        return torch.stack([part.conj() for part in parts])

    compare(world, collective, lambda x: x.transpose(0, 1).conj())
    single = dist.nn.functional.all_to_all_single
    compare(world, lambda x: single(torch.empty_like(x), x), lambda x: x.transpose(0, 1))
