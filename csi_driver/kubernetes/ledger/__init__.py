"""Every node's free space, worked out from the reports and the API's objects."""
