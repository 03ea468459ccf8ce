"""Training programs that `whole_jobs` launches, each written for hpcload and for DDP.

mpiexec -n 2 python -m benchmarks.jobs.NAME FOLDER CONTENDER
"""
