"""From files to rows that any rank can take.

`store.Store` is the public class, and `rows.Rows` what a loader sees of it. A constructor goes
through `sources` (which uses `discovery` and `formats`, and those `storage`) to describe the
fields, and through `memory` to place them. `views` and `mapping` make stores from stores.

A field's *form* is its `schema.FieldInfo`: the dtype and shape of one row.
"""
