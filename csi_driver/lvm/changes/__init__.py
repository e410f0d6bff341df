"""The commands that change something. Only the writer imports them."""
