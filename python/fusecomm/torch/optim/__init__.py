"""An optimizer whose state is sharded among the ranks, its checkpoints, and clipping."""
