"""What every package needs of the process and its machine: CUDA, limits, memory, sockets, threads and the log.

Nothing here knows of jobs, rounds or checkpoints, or imports another package of ours.
"""
