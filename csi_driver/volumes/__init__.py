"""What happens to a volume: create, attach, copy, grow, wipe, recover. It knows nothing of gRPC."""
