"""Which files a field means, and which of their rows belong together.

`Store.open` runs it on every rank's main thread, and `hpcload inspect` in one process. Terms:

spread  maps a function over items, divided among the ranks, and gives all results to each. `alone`
        does so in this process. A function is "collective" here if it calls a spread
part    one of the files whose rows, end to end, make a field
source  the reader of one field in one file
key     a column, variable or array within a file
form    a field's dtype and row shape
export  the shards that one program wrote together, such as train-00001-of-00003
listed  of files: named one by one by the user, and not found by a glob or in a folder

Read `finder.py` first. It lists the files (`files`, `folders`), refuses an incomplete or mixed set
(`exports`, `results`), describes each field (`parts`), and matches the rows of fields that lie in
different files (`pairing`, `joining`, `coordinates`).
"""
