"""What a snapshot holds, and how each part is saved and loaded.

The kernel saves variables from `saving`. `modules` surveys what is imported, `records` writes each variable, and
`pickler` chooses how to write an object: by `definitions`, `instances`, `particular` or `arrays`.

It loads them from `loading`. The pickles call `rebuilders`, and `salvage` takes over after a failure.
`version_1` and `reimports` are for the first format.

The supervisor saves and restores files, with `folders`, `files`, `unpacking` and `moves`.
"""
