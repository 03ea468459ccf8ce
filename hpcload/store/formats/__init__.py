"""One module a file format, and what they have in common.

`source` has the interfaces that a reader implements, and `registry` recognises a file's format.
"""
