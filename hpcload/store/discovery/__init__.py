"""Which files a field means, and which of their rows belong together.

`finder.Finder` is the way in. It lists the files (`files`, `folders`), refuses an incomplete or
mixed set (`exports`, `results`), describes each field (`parts`), and matches the rows of fields
that lie in different files (`pairing`, `joining`, `coordinates`).

"Collective" here means that a function calls a `Spread`, and so needs all ranks if that does.
"""
