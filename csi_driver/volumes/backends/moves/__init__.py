"""The plan for a group's orders: what is moved or rebuilt where, and how the group then is."""
