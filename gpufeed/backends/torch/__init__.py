"""The primitives in torch operations, for any device.

A kernel takes a primitive and an (N, C, H, W) tensor. It never writes to that tensor, and may return a view of it.
Off the CPU, the number of operations does not depend on N, and none waits for the device. The exceptions are
samples of unequal size, which go one by one, and HostCall.
"""

from gpufeed.backends.torch.dispatch import run
from gpufeed.backends.torch.pixels import Pixels

__all__ = ["Pixels", "run"]
