"""All that the features have to do in a group, in one table."""
