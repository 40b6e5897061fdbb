"""Races to AdamW's loss: the workloads, the contestants, their tuning and the plot."""
