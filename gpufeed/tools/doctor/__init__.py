"""Answer "why is my GPU idle?": check the machine, or watch a training script and name what slows it.

Once the script has imported torch, `watch` wraps the iteration of every DataLoader class, and a few tensor methods. A
step runs from one request for a batch to the next. Each loop's first step is left out as a warm-up, and so is any step
in which gpufeed compiles. NVML is read five times a second, for the GPUs on which the script holds memory.
"""
