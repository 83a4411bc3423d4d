"""How long the recovery runs by default, and on batches of what size."""

from __future__ import annotations

from prune_kit.recovery.batches import Batches

CPU_BATCH = 32
# The default length: the most steps, and the most work in MACs. The CPU's take about a minute on 2 cores.
CPU_STEPS, CPU_WORK = 200, 1.5e12
GPU_STEPS, GPU_WORK = 500, 4e15
MOST_PASSES, FEWEST_STEPS = 200, 10
MACS_PER_BYTE, MACS_PER_OP = 10, 1e6  # what else takes a CPU's time


def batch_size(batches: Batches) -> int:
    return min(batches.batch_size, CPU_BATCH) if batches.device.type == "cpu" and batches.pool else batches.batch_size


def default_steps(batches: Batches) -> int:
    """From the model's cost and never from a clock, so that the result does not depend on the machine's load."""
    size = min(batch_size(batches), batches.samples)
    most, work, forward = GPU_STEPS, GPU_WORK, size * batches.sample_macs
    if batches.device.type != "cuda":
        most, work = CPU_STEPS, CPU_WORK
        forward += size * batches.sample_bytes * MACS_PER_BYTE + len(batches.tape.steps) * MACS_PER_OP
    # A step is the teacher's forward, the student's, and a backward of twice that.
    steps = int(min(most, work / max(4 * forward, 1), MOST_PASSES * batches.samples / size))
    return steps if steps >= FEWEST_STEPS else 0
