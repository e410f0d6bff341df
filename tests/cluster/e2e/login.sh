#!/bin/sh
# Runs each command that Kubernetes' storage suite sends to the node. Its user is root already.
sudo() { [ "$1" = --version ] || "$@"; }
eval "$SSH_ORIGINAL_COMMAND"
