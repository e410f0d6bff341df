"""Start-up, recovery and clean-up. `plan` says what is due, and `loop` carries it out."""
