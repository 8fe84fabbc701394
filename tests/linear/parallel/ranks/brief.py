"""The checks whose outcome depends most on the number of ranks and on their transport."""

import torch

from tests.linear.parallel import splitting


def check_accuracy(world):
    for kind in splitting.STOCK:
        splitting.check_accuracy(world, world.device, kind, [torch.bfloat16])


def check_partial_sums_are_rounded_once(world):
    for kind in splitting.STOCK:
        splitting.check_partial_sums_are_rounded_once(world, world.device, kind)


def check_training_with_clipping(world):
    for kind in splitting.STOCK:
        splitting.check_training_with_clipping(world, world.device, kind, [2])
