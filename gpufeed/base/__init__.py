"""Devices, threads, process state, nested values and random numbers."""
