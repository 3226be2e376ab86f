"""The sources of whole images: in folders, tables and tar shards, with labels or masks."""
