"""The checks whose outcome depends most on the number of ranks and on their transport."""

import torch

from tests.linear.parallel import splitting


def check_accuracy(world):
    splitting.check_accuracy(world, world.device, [torch.bfloat16])


def check_partial_sums_are_rounded_once(world):
    splitting.check_partial_sums_are_rounded_once(world, world.device)


def check_training_with_clipping(world):
    splitting.check_training_with_clipping(world, world.device, [2])
