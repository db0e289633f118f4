"""Keeping to one team of OpenMP threads.

Every thread that runs PyTorch on a CPU gets a team as large as the machine. Once there are more such threads than
cores, GNU OpenMP lets them all sleep between operations, and a pass takes up to 60% longer.
"""

import ctypes
import sys

import torch

SOFT_PAUSE = 1


def disband_team() -> None:
    """This thread's. It gets a new one if it runs PyTorch again."""
    if sys.platform != "linux" or torch.get_num_threads() == 1:  # a forked child would wait for its parent's threads
        return
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(SOFT_PAUSE)
