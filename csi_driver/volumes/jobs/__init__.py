"""Work that outlasts a call. `table` lists the kinds."""
