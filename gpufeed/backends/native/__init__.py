"""The fused passes on a CPU, compiled by Numba. They hold no GIL, and work on strips that fit a core's first cache."""
