"""`Store.map`: new rows that a user's function makes, in memory or in a folder.

The source is cut into stretches, each of which one rank maps batch by batch. Read `inputs.py`
first, which `Store.map` calls on every rank, and then `in_memory.py` or `on_disk.py`. All runs on
the main thread, but for the heartbeat in `pulse.py`. Terms:

stretch  a unit of work: consecutive rows, cut alike on any rank count (`Rows.stretches`)
result   the output folder. It is *whole* once its manifest has been written
part     the output files of one stretch
tally    a part's counts of rows and batches, and the hash of its source rows
mark     the checkpoint of one stretch, from which a killed map goes on
recipe   identifies the function, the source and the batch size of a result
form     a field's dtype and row shape (`FieldInfo`)
code     in `CodeWatch` and `trials.py`, the integer that stands for a category
"""
